#!/usr/bin/env python3
"""Lists every statement of Debian's python3.11d, with stepdiff and with `stap -l`, and checks one against the other."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import best, binary, run, scratch, table

PROGRAM = "/usr/bin/python3.11d"
POINT = f'process("{PROGRAM}").statement("*@*:*")'
Line = tuple[str, int]


def kernel_stubs(folder: Path) -> Path:
    """stap wants a kernel's build tree even to list user-space points, but reads only these files of it."""
    files = {
        "Module.symvers": "",
        ".config": "CONFIG_UPROBES=y\nCONFIG_ARCH_SUPPORTS_UPROBES=y\nCONFIG_TRACEPOINTS=y\n",
        "include/config/kernel.release": "6.1.0\n",
        "System.map": "0 T arch_uretprobe_hijack_return_addr\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def listed_lines(listing: bytes) -> set[Line]:
    return {(file, int(line)) for file, line in re.findall(r'@([^"]*):(\d+)"\)$', listing.decode(), re.MULTILINE)}


def statement_rows() -> set[Line]:
    """readelf names a row's file without its folder."""
    dump = subprocess.run(["readelf", "-W", "--debug-dump=decodedline", PROGRAM], capture_output=True, check=True)
    rows = re.findall(r"^(\S+) +(\d+) +0x.* x$", dump.stdout.decode(), re.MULTILINE)
    return {(os.path.basename(file), int(line)) for file, line in rows}


def main() -> None:
    stepdiff = binary()
    with scratch() as folder:
        ours = best([stepdiff, "-l", POINT])
        theirs = run(["stap", "-r", kernel_stubs(folder), "-l", POINT])
    rows = statement_rows()
    wanted = {(file, line) for file, line in listed_lines(theirs.output) if (os.path.basename(file), line) in rows}
    missing = wanted - listed_lines(ours.output)
    table(
        ["Every statement of python3.11d", "stap -l", "stepdiff -l", "Ratio"],
        [
            ["Seconds", f"{theirs.seconds:.1f}", f"{ours.seconds:.2f}", f"{theirs.seconds / ours.seconds:.0f}"],
            ["Peak MiB", f"{theirs.peak_mib:.0f}", f"{ours.peak_mib:.0f}", f"{theirs.peak_mib / ours.peak_mib:.1f}"],
            ["stap's lines that have an is_stmt row", f"{len(wanted):,}", f"{len(wanted) - len(missing):,}", ""],
        ],
    )
    if missing:
        sys.exit(f"not listed: {sorted(missing)[:20]}")


if __name__ == "__main__":
    main()
