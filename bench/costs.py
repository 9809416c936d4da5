#!/usr/bin/env python3
"""What system calls, a live process and a whole `why` cost, each beside its peer."""

import os
import shlex
import subprocess
from pathlib import Path

from harness import HERE, best, binary, run, scratch, table

STEPDIFF = binary()
PIECES = 200_000


def row(work: str, seconds: float, peer: str, peer_seconds: float) -> list[str]:
    return [work, f"{seconds:.2f} s", peer, f"{peer_seconds:.2f} s", f"{seconds / peer_seconds:.3f}"]


def small_calls() -> list[list[str]]:
    run(["gcc", "-O2", "-g", "-o", "small_calls", HERE / "small_calls.c"])
    Path("from").write_bytes(os.urandom(64 * PIECES))
    command = ["./small_calls", "from", "to"]
    ours = best([STEPDIFF, "record", "-o", "trace", "--", *command]).seconds
    assert Path("to").read_bytes() == Path("from").read_bytes()
    strace = run(["strace", "-f", "-o", "log", *command]).seconds
    return [
        row(f"{2 * PIECES:,} small reads and writes, inputs recorded", ours, "`strace -f`", strace),
        row("the same", ours, "untraced", best(command).seconds),
    ]


def attached(*flags: str) -> float:
    """The seconds that a million requests take, from a second and a half after `record --pid` is ready."""
    with subprocess.Popen(["./steady"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as target:
        command = [STEPDIFF, "record", "-o", "trace", "--pid", str(target.pid), *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            assert tracer.stderr and any("ready" in line for line in tracer.stderr), "it never got ready"
            printed, _ = target.communicate("go\n")
            tracer.communicate()
    return float(printed.split()[0])


def live_process() -> list[str]:
    run(["gcc", "-O2", "-g", "-o", "steady", HERE / "steady.c"])
    default, rewrite = attached(), attached("--engine", "rewrite")
    return row("a million requests of a busy process under `record --pid`", default, "with `--engine rewrite`", rewrite)


def why_ls() -> list[str]:
    Path("d").mkdir()
    Path("d/.hidden").touch()
    good, bad = "ls d -A", "POSIXLY_CORRECT=1 ls d -A"
    ours = best([STEPDIFF, "why", "--good", good, "--bad", bad], statuses=(0, 1))
    assert b"POSIXLY_CORRECT (confirmed" in ours.output
    thirty = f"for run in $(seq 30); do strace -f -o log sh -c {shlex.quote(good)}; done"
    return row(f"`why` on `{bad}`", ours.seconds, "thirty runs under `strace -f`", best(["sh", "-c", thirty]).seconds)


if __name__ == "__main__":
    with scratch():
        table(["Work", "Time", "Against", "Its time", "Ratio"], [*small_calls(), live_process(), why_ls()])
