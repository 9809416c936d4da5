#!/usr/bin/env python3
"""Counts one system call with stepdiff's two languages and with bpftrace. Needs root.

Each tool counts only in the command that it starts. The cost is what the command itself measures.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from harness import HERE, Word, best, binary, run, scratch, table

CALLS = 1_000_000
ROUNDS = 9

D_PROGRAM = 'syscall::getppid:entry { @ = count(); } END { printa("counted %@d\\n", @); }'
STAP_SCRIPT = 'global n probe syscall.getppid { n++ } probe end { printf("counted %d\\n", n) }'
BPFTRACE_PROGRAM = "tracepoint:syscalls:sys_enter_getppid /pid == cpid/ { @counted = count(); }"

# bpftrace needs tracefs, which is mounted where no other process sees it. Every tool is started so.
WITH_TRACEFS = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec "$@"',
    "sh",
]


def number_after(word: str, output: bytes) -> float:
    found = re.search(word.encode() + rb":? ([\d.]+)", output)
    return float(found[1]) if found else 0


def measure(
    name: str, outputs: list[bytes], command: Callable[[str], list[Word]], program: Path, untraced: float
) -> list[str]:
    each = min(number_after("each", output) for output in outputs)
    counted = min(number_after("counted", output) for output in outputs)
    idle = best([*WITH_TRACEFS, *command(f"{program} 0")], ROUNDS)
    return [name, f"{each - untraced:.0f}", f"{counted / CALLS:.2%}", f"{idle.seconds * 1000:.0f}", f"{idle.peak_mib:.0f}"]


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("this needs root")
    stepdiff = binary()
    tools: dict[str, Callable[[str], list[Word]]] = {
        "stepdiff dtrace": lambda target: [stepdiff, "dtrace", "-qn", D_PROGRAM, "-c", target],
        "stepdiff -e": lambda target: [stepdiff, "-e", STAP_SCRIPT, "-c", target],
        "bpftrace": lambda target: ["bpftrace", "-e", BPFTRACE_PROGRAM, "-c", target],
    }
    with scratch() as folder:
        program = folder / "syscalls"
        run(["gcc", "-O2", "-o", program, HERE / "syscalls.c"])
        # The tools take turns, so that a slow minute of the machine hits all of them.
        untraced = float("inf")
        outputs: dict[str, list[bytes]] = {name: [] for name in tools}
        for _ in range(ROUNDS):
            untraced = min(untraced, number_after("each", run([program, str(CALLS)]).output))
            for name, command in tools.items():
                outputs[name].append(run([*WITH_TRACEFS, *command(f"{program} {CALLS}")]).output)
        print(f"Untraced, a call takes {untraced:.0f} ns.\n")
        rows = [measure(name, outputs[name], command, program, untraced) for name, command in tools.items()]
        table(["Tool", "ns added to a call", "Calls counted", "ms from start to end, with no calls", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
