#!/usr/bin/env python3
"""Times the tracing of scripts against each language's own way, and `why` on a small Python script.

The Python that runs this is also the one that is measured. It needs PySnooper: `pip install pysnooper`.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import Word, best, binary, run, scratch, table

PYTHON_WORK = """
def work(count):
    totals = {"even": 0, "odd": 0}
    recent = []
    for number in range(count):
        kind = "odd" if number % 2 else "even"
        totals[kind] += number
        recent = recent[-4:] + [str(number)]
    return totals
"""
PYTHON_END = "work(50_000)\n"
# The least that a hook written in Python must do: fetch the variables, and write them out.
PYTHON_HOOK = """
import marshal, sys
log = open("log", "wb")
def hook(frame, event, argument):
    log.write(marshal.dumps((frame.f_lineno, dict(frame.f_locals))))
    return hook
sys.settrace(hook)
"""
BASH_WORK = """
total=0
for ((number = 0; number < 50000; number++)); do
    name="item$number"
    if [ "${#name}" -gt 6 ]; then
        total=$((total + number))
    fi
done
"""
BASH_HOOK = """exec 9>log; trap 'echo "$LINENO $number $name $total" >&9' DEBUG\n"""
PERL_WORK = """
my %totals;
for my $number (1 .. 200_000) {
    my $kind = $number % 2 ? "odd" : "even";
    $totals{$kind} += $number;
}
"""
# It records no variable, since Perl code cannot see another scope's without a module.
PERL_HOOK = 'package DB; open my $log, ">", "log"; sub DB { print $log join(" ", caller), "\\n" } 1;\n'
LUA_WORK = """
local totals = {odd = 0, even = 0}
for number = 1, 200000 do
    local kind = number % 2 == 1 and "odd" or "even"
    totals[kind] = totals[kind] + number
end
"""
LUA_HOOK = """
local log = io.open("log", "w")
debug.sethook(function(_, line)
    for index = 1, math.huge do
        local name, value = debug.getlocal(2, index)
        if not name then break end
        log:write(line, name, tostring(value))
    end
end, "l")
"""
SETTINGS = """
import os, sys
verbose = bool(os.environ.get("REPORT_VERBOSE"))
lines = [f"row {number}" for number in range(20)]
if verbose:
    lines.insert(0, "starting")
sys.exit(lines[0] != "row 0")
"""


@dataclass
class Workload:
    language: str
    command: list[Word]
    # Other ways to trace it, by name.
    peers: dict[str, list[Word]]


def written(name: str, text: str) -> str:
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def workloads() -> list[Workload]:
    python = sys.executable
    snooped = written("snooped.py", f"import pysnooper\n@pysnooper.snoop('log', overwrite=True){PYTHON_WORK}{PYTHON_END}")
    hooked = written("hooked.py", PYTHON_WORK + PYTHON_HOOK + PYTHON_END)
    written("Devel/Lines.pm", PERL_HOOK)
    return [
        Workload(
            f"Python {sys.version_info.major}.{sys.version_info.minor}",
            [python, written("work.py", PYTHON_WORK + PYTHON_END)],
            {"PySnooper": [python, snooped], "a minimal `sys.settrace` hook": [python, hooked]},
        ),
        Workload(
            "bash",
            ["bash", written("work.sh", BASH_WORK)],
            {
                "`bash -x` to a file": ["bash", "-x", "work.sh"],
                "a minimal DEBUG trap": ["bash", written("hooked.sh", BASH_HOOK + BASH_WORK)],
            },
        ),
        Workload(
            "Perl",
            ["perl", written("work.pl", PERL_WORK)],
            {"`DB::DB`, without variables": ["perl", "-I.", "-d:Lines", "work.pl"]},
        ),
        Workload(
            "Lua",
            ["lua5.4", written("work.lua", LUA_WORK)],
            {"a minimal `debug.sethook`": ["lua5.4", written("hooked.lua", LUA_HOOK + LUA_WORK)]},
        ),
    ]


def main() -> None:
    rows: list[list[str]] = []
    for workload in workloads():
        plain = best(workload.command).seconds
        ours = best([binary(), "record", "--lines", "script", "-o", "trace", "--", *workload.command]).seconds
        events = json.loads(run([binary(), "show", "--summary", "--json", "trace"]).output)["events"]
        for name, command in workload.peers.items():
            theirs = best(command, times=2).seconds
            times = [f"{seconds:.2f} s" for seconds in (plain, ours)]
            rows.append([workload.language, f"{events:,}", *times, name, f"{theirs:.2f} s", f"{ours / theirs:.3f}"])
    table(["Script", "Events", "Untraced", "stepdiff", "Against", "Its time", "Ratio"], rows)

    line = f"{sys.executable} {written('settings.py', SETTINGS)}"
    why = [binary(), "why", "--json", "--good", line, "--bad", f"REPORT_VERBOSE=0 {line}"]
    result = best(why, statuses=(1,))
    first = json.loads(result.output)["findings"][0]
    place = f"{Path(first['file']).name}:{first['line']}"
    table(["Command", "Time", "First finding"], [["`why`", f"{result.seconds:.1f} s", place]])


if __name__ == "__main__":
    with scratch():
        main()
