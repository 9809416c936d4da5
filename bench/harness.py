"""What the benchmarks share: timing a command, and printing a table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
Word = str | Path


@dataclass
class Run:
    seconds: float
    peak_mib: float
    output: bytes


def binary() -> str:
    """The stepdiff to measure: the first argument, or else the release build."""
    return str(Path(sys.argv[1] if len(sys.argv) > 1 else HERE.parent / "target/release/stepdiff").resolve())


@contextmanager
def scratch() -> Iterator[Path]:
    """Works in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="stepdiff-bench") as folder:
        os.chdir(folder)
        try:
            yield Path(folder)
        finally:
            os.chdir(HERE)


def run(command: Sequence[Word], statuses: Sequence[int] = (0,)) -> Run:
    """One run. The peak is that of the largest process among the command and its descendants."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode not in statuses:
            sys.exit(f"{str(command)[:500]} exited with {child.returncode}:\n{errors.read().decode(errors='replace')}")
        return Run(seconds, usage.ru_maxrss / 1024, output.read())


def best(command: Sequence[Word], times: int = 3, statuses: Sequence[int] = (0,)) -> Run:
    return min((run(command, statuses) for _ in range(times)), key=lambda result: result.seconds)


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print("|", " | ".join(row), "|")
    print(flush=True)
