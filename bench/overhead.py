#!/usr/bin/env python3
"""What recording costs, end to end into a file, beside uftrace and gdb."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import HERE, Run, best, binary, run, scratch, table

ROUNDS = "300000"
PYTHON = "/usr/bin/python3.11"
THREADS_AND_FIB = """
import sys, threading
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
results = []
threads = [threading.Thread(target=lambda: results.append(fib(22))) for _ in range(4)]
for thread in threads: thread.start()
print(fib(int(sys.argv[1])))
for thread in threads: thread.join()
print(results)
"""
GDB_SCRIPT = """
class Line(gdb.Breakpoint):
    def stop(self):
        gdb.write("hit\\n")
        gdb.execute("info locals")
        gdb.execute("info args")
        return False
gdb.execute("starti")
for address in {row.pc for row in gdb.lookup_global_symbol("main").symtab.linetable() if row.line}:
    Line(f"*{address}", internal=True)
gdb.execute("continue")
"""


@dataclass
class Recording:
    run: Run
    events: int
    hits: int
    size: int


def record(flags: Sequence[str], command: Sequence[str], times: int = 3) -> Recording:
    result = best([binary(), "record", "-o", "trace", *flags, "--", *command], times)
    summary = json.loads(run([binary(), "show", "--summary", "--json", "trace"]).output)
    assert summary["complete"] and summary["lost"] == 0, summary
    assert result.output == run(command).output, "the traced program printed something else"
    return Recording(result, summary["events"], summary["hits"], Path("trace").stat().st_size)


def uftrace(*flags: str) -> float:
    result = run(["uftrace", "record", *flags, "-d", "calls", "./hot-pg", ROUNDS])
    shutil.rmtree("calls")
    return result.seconds


def row(name: str, recording: Recording, against: str, seconds: float) -> list[str]:
    return [
        name,
        f"{recording.events / 1e6:.0f} M",
        f"{recording.run.seconds:.2f} s",
        f"{recording.run.seconds / seconds:.2f} × {against} ({seconds:.2f} s)",
        f"{recording.size / recording.events:.3f}",
        f"{recording.run.peak_mib:.0f} MiB",
    ]


def whole_runs() -> None:
    hot, python = ["./hot", ROUNDS], [PYTHON, "-c", THREADS_AND_FIB]
    lines, no_values = record(["--vars", "none"], hot), ["--vars", "none"]
    rows = [
        row("`hot.c`, `--vars none`", lines, "`uftrace record`", uftrace()),
        row("the same", lines, "untraced", best(hot).seconds),
        row("`hot.c`, all locals", record([], hot), "`uftrace record -a`", uftrace("-a")),
    ]
    for number in ("29", "34"):
        command = [*python, number]
        name = f"CPython, four threads and `fib({number})`, `--vars none`"
        rows.append(row(name, record(no_values, command), "untraced", best(command).seconds))
    table(["Workload", "Events", "Time", "Ratio", "Bytes an event", "Peak memory"], rows)


def per_hit() -> None:
    """The difference between a short run and a long one, so that start-up cancels out."""

    def gdb(rounds: int) -> tuple[float, int]:
        result = best(["gdb", "-q", "-nx", "-batch", "-x", "lines.py", "--args", "./hot", str(rounds)])
        return result.seconds, result.output.count(b"hit\n")

    def engine(name: str, rounds: int) -> tuple[float, int]:
        recording = record(["--engine", name], ["./hot", str(rounds)])
        return recording.run.seconds, recording.hits

    def nanos(short: tuple[float, int], long: tuple[float, int]) -> float:
        return (long[0] - short[0]) / (long[1] - short[1]) * 1e9

    Path("lines.py").write_text(GDB_SCRIPT)
    costs = {
        "gdb, a Python breakpoint that prints locals": nanos(gdb(1), gdb(30)),
        "ptrace engine, with locals": nanos(engine("ptrace", 1), engine("ptrace", 300)),
        "rewrite engine, with locals": nanos(engine("rewrite", 1), engine("rewrite", 100_000)),
    }
    slowest = max(costs.values())
    table(["Tracer", "A hit", "Times as fast as gdb"], [[name, f"{cost:,.0f} ns", f"{slowest / cost:,.0f}"] for name, cost in costs.items()])


if __name__ == "__main__":
    with scratch():
        run(["gcc", "-O2", "-g", "-o", "hot", HERE / "hot.c"])
        run(["gcc", "-O2", "-g", "-pg", "-o", "hot-pg", HERE / "hot.c"])
        whole_runs()
        per_hit()
