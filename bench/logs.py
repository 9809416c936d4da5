#!/usr/bin/env python3
"""Sorts text logs of two sizes with `stepdiff show --sort`, beside sort(1), which does not keep records together."""

import os
import random
from pathlib import Path

from harness import Run, Word, binary, run, scratch, table

DUMP = "         0: 47 45 54 20 2f 20 48 54 54 50 2f 31 2e 31 0d 0a  GET / HTTP/1.1..\n"


def write_log(path: Path, records: int) -> None:
    chance = random.Random(1)
    with path.open("w") as log:
        for _ in range(records):
            log.write(f"{chance.randrange(10**12, 10**13)} smbd 4711 packet-in\n{DUMP}{DUMP}")


def discarding(*command: Word) -> Run:
    """The output is as long as the log, and keeping it would measure the disk."""
    return run(["sh", "-c", 'exec "$@" > /dev/null', "sh", *command])


def main() -> None:
    stepdiff = binary()
    os.environ["LC_ALL"] = "C"
    rows = []
    with scratch() as folder:
        log = folder / "log"
        for records in (500_000, 5_000_000):
            write_log(log, records)
            ours = discarding(stepdiff, "show", "--sort", log)
            ratio = ours.seconds / discarding("sort", "-s", "-n", "-S", "16M", log).seconds
            size = log.stat().st_size >> 20
            rows.append([f"{size} MiB", f"{ours.seconds:.1f} s", f"{ratio:.2f} times", f"{ours.peak_mib:.0f} MiB"])
    table(["Log", "`show --sort`", "Against `sort -s -n -S 16M`", "Peak memory"], rows)


if __name__ == "__main__":
    main()
