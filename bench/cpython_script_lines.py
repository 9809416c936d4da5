#!/usr/bin/env python3
"""Runs modules of CPython's own test suite untraced and with their own lines traced, and compares the results.

The Python that runs this is the one that is tested. Further arguments name other modules.
"""

import json
import re
import sys

from cpython_suite import verdicts
from harness import binary, run, scratch, table

MODULES = [
    "json", "re", "exceptions", "generators", "coroutines", "asyncgen", "contextlib", "dataclasses", "enum", "descr",
    "gc", "functools", "scope", "class", "dict", "set", "with", "threading", "signal", "csv",
]
RECORD = ["record", "-o", "trace", "--lines", "script", "--last", "64M"]


def main() -> int:
    rows = []
    for module in sys.argv[2:] or MODULES:
        command = [sys.executable, "-m", "test", "-v", f"test_{module}"]
        files = ["--file", f"test_{module}.py", "--file", f"test_{module}/*", "--file", f"{module}.py"]
        plain, traced = run(command, (0, 2)), run([binary(), *RECORD, *files, "--", *command], (0, 2))
        summary = json.loads(run([binary(), "show", "--summary", "--json", "trace"]).output)
        differing = sorted(set(verdicts(plain.output)) ^ set(verdicts(traced.output)))
        count = sum(int(number) for number in re.findall(rb"^Ran (\d+) tests", traced.output, re.MULTILINE))
        outcome = b"; ".join(differing).decode() or "the same"
        rows.append([f"`test_{module}`", str(count), f"{summary['events']:,}", outcome])
        print(*rows[-1], file=sys.stderr)
    table(["Module", "Tests", "Events", "Results"], rows)
    return 0 if all(row[3] == "the same" for row in rows) else 1


if __name__ == "__main__":
    with scratch():
        sys.exit(main())
