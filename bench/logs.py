#!/usr/bin/env python3
"""Sorts text logs of two sizes with `stepdiff show --sort`, beside sort(1), which does not keep records together."""
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DUMP = "         0: 47 45 54 20 2f 20 48 54 54 50 2f 31 2e 31 0d 0a  GET / HTTP/1.1..\n"


def write_log(path: Path, records: int) -> None:
    chance = random.Random(1)
    with path.open("w") as log:
        for _ in range(records):
            log.write(f"{chance.randrange(10**12, 10**13)} smbd 4711 packet-in\n{DUMP}{DUMP}")


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak of memory in MiB."""
    start = time.monotonic()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"LC_ALL": "C"})
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit(f"{command} failed")
    return time.monotonic() - start, usage.ru_maxrss / 1024


def main() -> None:
    print("| Log | `show --sort` | Against `sort -s -n -S 16M` | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for records in (500_000, 5_000_000):
            write_log(log, records)
            ours, memory = measure([sys.argv[1], "show", "--sort", str(log)])
            theirs, _ = measure(["sort", "-s", "-n", "-S", "16M", str(log)])
            print(f"| {log.stat().st_size >> 20} MiB | {ours:.1f} s | {ours / theirs:.2f} times | {memory:.0f} MiB |")


if __name__ == "__main__":
    main()
