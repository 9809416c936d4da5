#!/usr/bin/env python3
"""What it costs to ask about one place of a long trace, beside the time that recording it took."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
import time

from harness import HERE, Run, best, binary, run, scratch, table

STEPDIFF = binary()
# hot.c makes about 500 events a round.
ROUNDS = "202000"


def open_view() -> Run:
    """From the start of `view` until it has drawn the source in a terminal of 80 by 24."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    start = time.perf_counter()
    child = subprocess.Popen([STEPDIFF, "view", "trace"], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    while b"argv" not in screen:
        screen += os.read(ours, 1 << 16)
    seconds = time.perf_counter() - start
    os.write(ours, b"q")
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    os.close(ours)
    assert child.returncode == 0, screen
    return Run(seconds, usage.ru_maxrss / 1024, screen)


def main() -> None:
    with scratch():
        run(["gcc", "-O2", "-g", "-o", "hot", HERE / "hot.c"])
        recording = run([STEPDIFF, "record", "-o", "trace", "--", "./hot", ROUNDS]).seconds
        events = int(json.loads(run([STEPDIFF, "show", "--summary", "--json", "trace"]).output)["events"])
        print(f"Recording {events:,} events took {recording:.2f} s.\n")
        middle = 50_000_000
        questions = [
            "--tail 20",
            "--stack last",
            f"--stack {middle}",
            f"--around {middle}",
        ]
        # These read every event.
        scans = ["--file hot.c:38", "--history round --tail 5", "--tree --depth 1"]
        results = {}
        for flags in questions:
            results[f"`show {flags}`"] = best([STEPDIFF, "show", "trace", *flags.split()], times=2)
        results["opening `view`"] = min(open_view(), open_view(), key=lambda result: result.seconds)
        for flags in scans:
            results[f"`show {flags}`"] = run([STEPDIFF, "show", "trace", *flags.split()])
    rows = []
    for label, result in results.items():
        assert result.output, f"{label} printed nothing"
        rows.append([label, f"{result.seconds:.3f} s", f"{result.seconds / recording:.3f}", f"{result.peak_mib:.0f} MiB"])
    table(["Question", "Time", "Against recording", "Peak memory"], rows)


if __name__ == "__main__":
    main()
