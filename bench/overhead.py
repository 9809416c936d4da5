#!/usr/bin/env python3
"""What recording costs, end to end into a file, beside uftrace and gdb."""

import json
import shutil
from collections.abc import Callable, Sequence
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
LUA_FIB = "local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end print(fib(27))"
ENOUGH = "/usr/share/doc/zlib1g-dev/examples/enough.c"
GDB_SCRIPT = """
class Line(gdb.Breakpoint):
    def stop(self):
        gdb.execute("info locals")
        gdb.execute("info args")
        return False
linked = int(gdb.parse_and_eval("(long)&main"))
gdb.execute("starti")
bias = int(gdb.parse_and_eval("(long)&main")) - linked
for address in ADDRESSES:
    Line(f"*{bias + address}", internal=True)
gdb.execute("continue")
"""


@dataclass
class Recording:
    run: Run
    events: int
    size: int


def record(flags: Sequence[str], command: Sequence[str], times: int = 3) -> Recording:
    result = best([binary(), "record", "-o", "trace", *flags, "--", *command], times)
    summary = json.loads(run([binary(), "show", "--summary", "--json", "trace"]).output)
    assert summary["complete"] and summary["lost"] == 0, summary
    assert result.output == run(command).output, "the traced program printed something else"
    return Recording(result, summary["events"], Path("trace").stat().st_size)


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
    hot, python = ["./hot", ROUNDS], [PYTHON, "-c", THREADS_AND_FIB, "29"]
    lines, no_values = record(["--vars", "none"], hot), ["--vars", "none"]
    rows = [
        row("`hot.c`, `--vars none`", lines, "`uftrace record`", uftrace()),
        row("the same", lines, "untraced", best(hot).seconds),
        row("`hot.c`, all locals", record([], hot, times=2), "`uftrace record -a`", uftrace("-a")),
    ]
    with_locals = {
        "zlib's `enough 150 9 15`": ["./enough", "150", "9", "15"],
        "`words.cpp`": ["./words", "300000"],
        "Lua's interpreter, `fib(27)`": ["lua5.4", "-e", LUA_FIB],
    }
    for name, command in with_locals.items():
        recording = record(["--lines", "native", "--max-size", "8G"], command, times=1)
        rows.append(row(f"{name}, all locals", recording, "untraced", best(command).seconds))
    name = "CPython, four threads and `fib(29)`, `--vars none`"
    rows.append(row(name, record(no_values, python, times=2), "untraced", best(python).seconds))
    table(["Workload", "Events", "Time", "Ratio", "Bytes an event", "Peak memory"], rows)


def statements(rounds: int) -> list[dict[str, str]]:
    record(["--engine", "ptrace", "--vars", "none"], ["./hot", str(rounds)], times=1)
    events = map(json.loads, run([binary(), "show", "--json", "trace"]).output.splitlines())
    return [event for event in events if event["kind"] == "statement"]


def per_hit() -> None:
    """The difference between one round and many, so that start-up cancels out."""

    def gdb(rounds: int) -> float:
        return best(["gdb", "-q", "-nx", "-batch", "-x", "lines.py", "--args", "./hot", str(rounds)]).seconds

    def engine(name: str) -> Callable[[int], float]:
        return lambda rounds: record(["--engine", name], ["./hot", str(rounds)]).run.seconds

    def nanos(seconds: Callable[[int], float], rounds: int) -> float:
        return (seconds(1 + rounds) - seconds(1)) / (rounds * hits_a_round) * 1e9

    # Under ptrace each hit has a time of its own, which its events share.
    one, two = statements(1), statements(2)
    hits_a_round = len({event["time_ns"] for event in two}) - len({event["time_ns"] for event in one})
    addresses = {int(event["address"], 16) for event in two}
    Path("lines.py").write_text(GDB_SCRIPT.replace("ADDRESSES", str(addresses)))
    costs = {
        "gdb, a Python breakpoint that prints locals": nanos(gdb, 20),
        "ptrace engine, with locals": nanos(engine("ptrace"), 200),
        "rewrite engine, with locals": nanos(engine("rewrite"), 50_000),
    }
    slowest = max(costs.values())
    rows = [[name, f"{cost:,.0f} ns", f"{slowest / cost:,.0f}"] for name, cost in costs.items()]
    table(["Tracer", "A hit", "Times as fast as gdb"], rows)


if __name__ == "__main__":
    with scratch():
        run(["gcc", "-O2", "-g", "-o", "hot", HERE / "hot.c"])
        run(["gcc", "-O2", "-g", "-pg", "-o", "hot-pg", HERE / "hot.c"])
        run(["gcc", "-O2", "-g", "-o", "enough", ENOUGH])
        run(["g++", "-std=c++17", "-O2", "-g", "-o", "words", HERE / "words.cpp"])
        whole_runs()
        per_hit()
