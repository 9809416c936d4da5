#!/usr/bin/env python3
"""Scores `stepdiff why` on pairs of runs of real programs, each of which differs for one known reason.

Each case in cases.json is run twice: told the module and source files in which the runs part, and told only the
program's name. The cause must be named, and proved if it is of a kind that a re-run can swap. The place is right if
the first finding is in an accepted function, or without hints if one of the first three has one on its stack. The
accepted functions are model-labelled.

It needs Debian 12 with gcc, binutils, lua5.4, python3.11 and tzdata, and the debug packages libc6-dbg,
liblua5.4-0-dbg, python3.11-dbg, libbinutils-dbg and binutils-x86-64-linux-gnu-dbg.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENVIRONMENT = {"PATH": "/usr/bin:/bin"}
# What differs between any desktop and any job, and is to blame for nothing.
INNOCENT_GOOD = "export EDITOR=vi SESSION_SEAT=seat0; "
INNOCENT_BAD = "export INVOCATION_ID=8f1c; "
UNSWAPPABLE = {"file", "library", "other"}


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

    def cells(self) -> str:
        return f"{'yes' if self.cause else 'NO'} | {self.rank or 'none'} | {self.seconds:.1f} s"


def ask(binary: Path, case: Case, hinted: bool) -> tuple[dict[str, Any], float]:
    command = [str(binary), "why", "--json", "--name", case.program]
    command += ["--good", INNOCENT_GOOD + case.good, "--bad", INNOCENT_BAD + case.bad]
    if hinted:
        command += ["--probe", f'process("{case.module}").statement("*@{case.files}:*")']
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        subprocess.run(["bash", "-ec", case.setup], cwd=folder, env=ENVIRONMENT, check=True)
        start = time.monotonic()
        done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 1:
        print(f"{case.name}: status {done.returncode}: {done.stderr.decode(errors='replace')}", file=sys.stderr)
    return json.loads(done.stdout or "{}"), time.monotonic() - start


def names_cause(case: Case, report: dict[str, Any]) -> bool:
    cause = report.get("cause")
    if not cause or cause["confirmed"] == (case.kind in UNSWAPPABLE):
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


def score(binary: Path, case: Case, hinted: bool) -> Score:
    report, seconds = ask(binary, case, hinted)
    position = rank(case, report, with_callers=not hinted)
    return Score(names_cause(case, report), position, position is not None and position <= (1 if hinted else 3), seconds)


def total(scores: list[Score]) -> str:
    causes, places = sum(each.cause for each in scores), sum(each.place for each in scores)
    return f"{causes} | {places} right | {sum(each.seconds for each in scores):.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="the stepdiff to score")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    arguments = parser.parse_args()
    cases = [Case(**fields) for fields in json.loads(Path(__file__).with_name("cases.json").read_text())]
    cases = [case for case in cases if arguments.only in case.name and (os.geteuid() == 0 or not case.root)]

    print("| Case | With hints: cause | rank | time | Without: cause | rank | time |")
    print("|---|---|---|---|---|---|---|")
    hinted: list[Score] = []
    unhinted: list[Score] = []
    for case in cases:
        hinted.append(score(arguments.binary.resolve(), case, hinted=True))
        unhinted.append(score(arguments.binary.resolve(), case, hinted=False))
        print(f"| {case.name} | {hinted[-1].cells()} | {unhinted[-1].cells()} |", flush=True)
    print(f"| All {len(cases)} | {total(hinted)} | {total(unhinted)} |")


if __name__ == "__main__":
    main()
