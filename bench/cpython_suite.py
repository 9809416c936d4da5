#!/usr/bin/env python3
"""Runs modules of CPython's own test suite untraced and with every statement probed, and compares the results."""

import json
import re
import sys

from harness import binary, run, scratch, table

MODULES = ["json", "re", "threading", "signal", "subprocess", "exceptions"]
RECORD = ["record", "-o", "trace", "--vars", "none", "--last", "64M", "--"]


def verdicts(output: bytes) -> list[bytes]:
    """The tests that failed, and unittest's closing counts."""
    return sorted(re.findall(rb"^(?:(?:FAIL|ERROR): \S+|Ran \d+ tests|OK.*|FAILED.*)", output, re.MULTILINE))


def main() -> int:
    rows = []
    for module in sys.argv[2:] or MODULES:
        command = ["/usr/bin/python3.11", "-m", "test", "-v", f"test_{module}"]
        plain, traced = run(command, (0, 2)), run([binary(), *RECORD, *command], (0, 2))
        summary = json.loads(run([binary(), "show", "--summary", "--json", "trace"]).output)
        differing = sorted(set(verdicts(plain.output)) ^ set(verdicts(traced.output)))
        count = sum(int(number) for number in re.findall(rb"^Ran (\d+) tests", traced.output, re.MULTILINE))
        outcome = b"; ".join(differing).decode() or "the same"
        rows.append([f"`test_{module}`", str(count), outcome, str(summary["processes"]), f"{traced.seconds / plain.seconds:.1f}"])
    table(["Module", "Tests", "Results", "Processes", "Times the untraced run"], rows)
    return 0 if all(row[2] == "the same" for row in rows) else 1


if __name__ == "__main__":
    with scratch():
        sys.exit(main())
