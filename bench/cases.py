#!/usr/bin/env python3
"""Scores `stepdiff why` on pairs of runs of real programs, each of which differs for one known reason.

Each case in cases.json is run twice: told the module and source files in which the runs part, and told only the
program's name. The cause must be named and proved. The place is right if the first finding is in an accepted function,
or without hints if one of the first three has one on its stack. The accepted functions are model-labelled.

Usage: cases.py [STEPDIFF [TEXT]], where TEXT picks the cases whose names contain it.

It needs Debian 12 with gcc, binutils, lua5.4, python3.11 and tzdata, and the debug packages libc6-dbg,
liblua5.4-0-dbg, python3.11-dbg, libbinutils-dbg and binutils-x86-64-linux-gnu-dbg.
"""

import json
import os
import sys
from dataclasses import dataclass
from typing import Any

from harness import HERE, binary, run, scratch, table

STEPDIFF = binary()
BARE = ["env", "-i", "PATH=/usr/bin:/bin"]
# What differs between any desktop and any job, and is to blame for nothing.
INNOCENT_GOOD = "export EDITOR=vi SESSION_SEAT=seat0; "
INNOCENT_BAD = "export INVOCATION_ID=8f1c; "


@dataclass
class Case:
    name: str
    setup: str
    good: str
    bad: str
    program: str
    module: str
    files: str
    kind: str
    cause: str
    functions: list[str]
    root: bool = False


@dataclass
class Score:
    cause: bool
    rank: int | None
    place: bool
    seconds: float

    def cells(self) -> list[str]:
        return ["yes" if self.cause else "NO", str(self.rank or "none"), f"{self.seconds:.1f} s"]


def ask(case: Case, hinted: bool) -> tuple[dict[str, Any], float]:
    command = [*BARE, STEPDIFF, "why", "--json", "--name", case.program]
    command += ["--good", INNOCENT_GOOD + case.good, "--bad", INNOCENT_BAD + case.bad]
    if hinted:
        command += ["--probe", f'process("{case.module}").statement("*@{case.files}:*")']
    with scratch() as folder:
        folder.chmod(0o755)
        run([*BARE, "bash", "-ec", case.setup])
        done = run(command, statuses=(0, 1))
    return json.loads(done.output), done.seconds


def names_cause(case: Case, report: dict[str, Any]) -> bool:
    cause = report.get("cause")
    if not cause or not cause["confirmed"]:
        return False
    return any(
        part["kind"] == case.kind and f"/{part['name']}".endswith(f"/{case.cause}") for part in [cause, *cause["with"]]
    )


def rank(case: Case, report: dict[str, Any], with_callers: bool) -> int | None:
    for position, finding in enumerate(report.get("findings", []), start=1):
        functions = finding["stack"] if with_callers else [finding.get("function")]
        if set(functions) & set(case.functions):
            return position
    return None


def score(case: Case, hinted: bool) -> Score:
    report, seconds = ask(case, hinted)
    position = rank(case, report, with_callers=not hinted)
    return Score(names_cause(case, report), position, position is not None and position <= (1 if hinted else 3), seconds)


def total(scores: list[Score]) -> list[str]:
    causes, places = sum(each.cause for each in scores), sum(each.place for each in scores)
    return [str(causes), f"{places} right", f"{sum(each.seconds for each in scores):.0f} s"]


def main() -> None:
    only = sys.argv[2] if len(sys.argv) > 2 else ""
    cases = [Case(**fields) for fields in json.loads((HERE / "cases.json").read_text())]
    cases = [case for case in cases if only in case.name and (os.geteuid() == 0 or not case.root)]
    hinted, unhinted = ([score(case, hints) for case in cases] for hints in (True, False))
    rows = [[case.name, *first.cells(), *second.cells()] for case, first, second in zip(cases, hinted, unhinted)]
    rows.append([f"All {len(cases)}", *total(hinted), *total(unhinted)])
    table(["Case", "With hints: cause", "rank", "time", "Without: cause", "rank", "time"], rows)


if __name__ == "__main__":
    main()
