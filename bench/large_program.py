#!/usr/bin/env python3
"""Times `record` of a program with much debug info: without the cache, the first time and the second.

Usage: bench/large_program.py STEPDIFF [RECORD-FLAG...] -- COMMAND [ARG...]

For example, with Debian's ceph-osd and ceph-osd-dbg installed:

    bench/large_program.py target/release/stepdiff -- ceph-osd --version

The cache is a temporary folder, so the real one is neither used nor changed. Each figure is the best of three runs.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import Run, best, binary, run, table

ROUNDS = 3
# stepdiff's own default, whatever the environment says.
CACHE_MB = "2048"


def first_time(record: list[str], cache: Path) -> Run:
    shutil.rmtree(cache, ignore_errors=True)
    return run(record)


def summary(stepdiff: str, trace: Path) -> dict[str, object]:
    found: dict[str, object] = json.loads(run([stepdiff, "show", "--summary", "--json", trace]).output)
    return found


def main() -> None:
    if "--" not in sys.argv[2:]:
        sys.exit(__doc__)
    stepdiff = binary()
    with tempfile.TemporaryDirectory(prefix="stepdiff-bench") as folder:
        cache, trace = Path(folder, "cache"), Path(folder, "trace")
        record = [stepdiff, "record", "-o", str(trace), *sys.argv[2:]]
        os.environ["XDG_CACHE_HOME"] = str(cache)

        def row(name: str, result: Run) -> list[str]:
            size = sum(file.stat().st_size for file in cache.glob("*/*"))
            events = summary(stepdiff, trace)["events"]
            return [name, f"{result.seconds:.2f} s", f"{result.peak_mib:.0f} MiB", f"{size >> 20} MiB", f"{events:,}"]

        os.environ["STEPDIFF_CACHE_MB"] = "0"
        rows = [row("without the cache", best(record, ROUNDS))]
        os.environ["STEPDIFF_CACHE_MB"] = CACHE_MB
        firsts = [first_time(record, cache) for _ in range(ROUNDS)]
        rows.append(row("the first time", min(firsts, key=lambda result: result.seconds)))
        rows.append(row("the second time", best(record, ROUNDS)))
    table(["Run", "Time", "Peak memory", "Cache", "Events"], rows)


if __name__ == "__main__":
    main()
