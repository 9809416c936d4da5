#!/usr/bin/env python3
"""How the time and memory of `stepdiff diff` grow, beside the time that recording both runs took."""

import json
from dataclasses import dataclass

from harness import HERE, Run, best, binary, run, scratch, table

STEPDIFF = binary()
SMALL, LARGE = 10_000_000, 100_000_000


@dataclass
class Case:
    name: str
    events: int
    recording: float
    diff: Run


def events_in(trace: str) -> int:
    return int(json.loads(run([STEPDIFF, "show", "--summary", "--json", trace]).output)["events"])


def record(trace: str, command: list[str]) -> float:
    return run([STEPDIFF, "record", "--max-size", "8G", "-o", trace, "--", *command]).seconds


def measure(name: str, good: list[str], bad: list[str]) -> Case:
    recording = record("good", good) + record("bad", bad)
    diff = best([STEPDIFF, "diff", "--json", "good", "bad"], times=2, statuses=(1,))
    return Case(name, json.loads(diff.output)["good"]["events"], recording, diff)


def main() -> None:
    with scratch():
        run(["gcc", "-O2", "-g", "-o", "hot", HERE / "hot.c"])
        run(["gcc", "-O0", "-g", "-o", "branchy", HERE / "branchy.c"])
        record("sample", ["./hot", "1000"])
        rounds = [size * 1000 // events_in("sample") + 1 for size in (SMALL, LARGE)]
        cases = [measure("one extra loop turn", ["./hot", str(n)], ["./hot", str(n + 1)]) for n in rounds]
        turns = SMALL // 11
        for name, every in [("one turn differs", turns // 2 + 1), ("every second turn", 2), ("every turn", 1)]:
            cases.append(measure(name, ["./branchy", str(turns), "0"], ["./branchy", str(turns), str(every)]))
    table(
        ["Difference", "Events a side", "Diff", "Against recording both", "Against the first row", "Peak", "Findings"],
        [
            [
                case.name,
                f"{case.events:,}",
                f"{case.diff.seconds:.2f} s",
                f"{case.diff.seconds / case.recording:.2f}",
                f"{case.diff.seconds / cases[0].diff.seconds:.1f}",
                f"{case.diff.peak_mib:.0f} MiB",
                str(len(json.loads(case.diff.output)["findings"])),
            ]
            for case in cases
        ],
    )


if __name__ == "__main__":
    main()
