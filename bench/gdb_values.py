#!/usr/bin/env python3
"""Compares the values that stepdiff records with those that gdb reads, in Debian's optimised builds.

    bench/gdb_values.py [STEPDIFF] [--sample N] [--only NAME]

Statement addresses are drawn at random, with a fixed seed, and the first hits of each are compared scalar by scalar.
Both tools run the program with the same environment and without address randomisation. gdb then runs it again with
randomisation, and a scalar in which gdb disagrees with itself is put down to the run. Any other disagreement is
printed, and makes the exit status 1.
"""

import argparse
import bisect
import json
import os
import random
import re
import struct
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from harness import HERE, run, scratch, table

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
# Python's own allocator counts its pools by the alignment of a mapping, which moves when a tracer maps its buffers.
ENVIRONMENT = {"LC_ALL": "C.UTF-8", "PYTHONHASHSEED": "0", "PYTHONMALLOC": "malloc"}
HITS = 6
# A program can tell whether gdb has written to its stdout before it.
QUIETLY = ["sh", "-c", 'exec "$@" >/dev/null', "sh"]
TOKEN = re.compile(r'''"(?:\\.|[^"\\])*"(?:\.\.\.(?:\([^)]*\))?)?|'(?:\\.|[^'\\])*'|, |[][{}=]|[^][{}=,]+''')

# The interpreter seeds its hashes from the clock, so this host stops the clock.
LUA_HOST = """
void *luaL_newstate(void); void luaL_openlibs(void *); int luaL_loadstring(void *, const char *);
int lua_pcallk(void *, int, int, int, long, void *); void lua_close(void *);
long time(long *now) { return now ? *now = 1 : 1; }
int main(void) {
    void *lua = luaL_newstate();
    luaL_openlibs(lua);
    int failed = luaL_loadstring(lua,
        "local t = {} for i = 1, 40 do t[i] = ('%d:%5.2f:%q'):format(i * 7919 % 101, math.sin(i), i) end "
        "table.sort(t) local s = table.concat(t, ' '):gsub('(%d+):', '<%1>'):upper() "
        "local co = coroutine.wrap(function(...) for w in s:gmatch('%S+') do coroutine.yield(w, ...) end end) "
        "for i = 1, 9 do local o = setmetatable({}, {__index = function(_, k) return k .. co(i) end}) s = o.x end "
        "pcall(error, {string.unpack('i4d', string.pack('i4d', 1, 2.5))}) load(string.dump(function() end))() "
        "collectgarbage() return utf8.char(955), debug.traceback(), 2 ^ 0.5 // 1 | 3, tonumber('0x1p4')");
    failed = failed || lua_pcallk(lua, 0, 0, 0, 0, 0);
    lua_close(lua);
    return failed;
}
"""
LIBC_USER = """
#define _GNU_SOURCE
#include <fnmatch.h>
#include <getopt.h>
#include <locale.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
static int order(const void *a, const void *b) { return strcoll(*(char **)a, *(char **)b); }
int main(void) {
    setlocale(LC_ALL, "");
    for (int turn = 0; turn < 6; turn++) {
        char *words[] = {"prog", "zeta", "-a", "--long=3", "beta", 0}, text[200], *made;
        struct option options[] = {{"long", 1, 0, 'l'}, {0}};
        for (optind = 0; getopt_long(5, words, "a", options, 0) != -1;) continue;
        qsort(words, 5, sizeof *words, order);
        regex_t pattern; regmatch_t groups[3]; struct tm when; double number; int whole;
        regcomp(&pattern, "^([a-z]+|[[:digit:]]{2})*x?(ta)$", REG_EXTENDED);
        regexec(&pattern, words[turn % 5], 3, groups, 0);
        regfree(&pattern);
        asprintf(&made, "%d %.12g %-8s %#lx %ls", turn, turn / 7.0, words[3], 77L << turn, L"wide");
        sscanf(made, "%d %lf %20s", &whole, &number, text);
        fnmatch("*[0-9] ?*", made, 0);
        free(made);
        strptime("2001-02-03 04:05", "%F %R", memset(&when, 0, sizeof when));
        mktime(&when);
        strftime(text, sizeof text, "%c %Z", &when);
        FILE *file = fopen("/etc/passwd", "r");
        fgets(text, sizeof text, file);
        fclose(file);
    }
}
"""


@dataclass
class Workload:
    name: str
    module: Path
    command: list[str]
    source: str = ""
    # Addresses to draw. An interpreter passes its few hot ones so often that more would take gdb hours.
    sample: int = 800


Scalars = dict[str, list[str] | None]


def workloads() -> list[Workload]:
    # Without a shell gdb cannot pass an argument that needs quoting.
    Path("work.py").write_text("repr((sorted({str(n): n / 3 for n in range(30)}.items()), f'{7 ** 40:,}'.split(',')))")
    libbfd = next(LIBRARIES.glob("libbfd-*-system.so"), Path("libbfd"))
    return [
        Workload("glibc", LIBRARIES / "libc.so.6", ["./glibc"], LIBC_USER, 16000),
        Workload("Lua", LIBRARIES / "liblua5.4.so.0", ["./Lua"], LUA_HOST),
        Workload("binutils", libbfd, ["/usr/bin/objdump", "-xTR", "-W", "/usr/bin/true"]),
        Workload("CPython", Path("/usr/bin/python3.11"), ["/usr/bin/python3.11", "-S", "work.py"]),
    ]


def statement_addresses(module: Path) -> list[int]:
    build_id = re.search(rb"Build ID: (\w\w)(\w+)", run(["readelf", "-n", module]).output)
    debug = Path(f"/usr/lib/debug/.build-id/{build_id[1].decode()}/{build_id[2].decode()}.debug") if build_id else module
    described = debug if debug.exists() else module
    rows = run(["readelf", "--debug-dump=decodedline,no-follow-links", described]).output
    found = {int(address, 16) for address in re.findall(rb" [1-9]\d* +0x(\w+) .*x$", rows, re.MULTILINE)}
    found -= {int(address, 16) for address in re.findall(rb"\.S +\d+ +0x(\w+)", rows)}
    # gdb stops at each repetition of a string instruction.
    repeated = re.findall(rb"^ *(\w+):\trep", run(["objdump", "-d", "--no-show-raw-insn", module]).output, re.MULTILINE)
    found -= {int(address, 16) for address in repeated}
    # Rows also stand in the padding between functions, and at 0 for those that the linker dropped.
    symbols = re.findall(rb"^(\w+) (\w+) [tTwW] ", run(["nm", "-nS", described]).output, re.MULTILINE)
    starts, sizes = ([int(symbol[column], 16) for symbol in symbols] for column in (0, 1))

    def is_in_function(address: int) -> bool:
        index = bisect.bisect_right(starts, address) - 1
        return index >= 0 and address < starts[index] + sizes[index]

    return sorted(filter(is_in_function, found))


def scalars(text: str) -> dict[str, str]:
    """Takes a value apart: `{.a=1, .b=[2]}` has `1` at `.a` and `2` at `.b[0]`."""
    found, path = {}, []
    tokens = TOKEN.findall(text)
    for token, following in zip(tokens, [*tokens[1:], ""]):
        if token in "{[":
            path.append(0 if token == "[" else "")
        elif token in "}]":
            path.pop()
        elif token == ", " and isinstance(path[-1], int):
            path[-1] += 1
        elif following == "=":
            path[-1] = "." + token.removeprefix(".")
        elif token not in ("=", ", ") and not token.startswith("..."):
            found["".join(f"[{step}]" if isinstance(step, int) else step for step in path)] = token
    return found


def floats_agree(ours: str, theirs: str, size: str) -> bool:
    if theirs.startswith("<invalid") or not Decimal(theirs).is_finite():
        return theirs.startswith("<invalid") or ours.lstrip("-") == theirs.lstrip("-")
    if size == "16":
        return abs(Decimal(ours) - Decimal(theirs)) <= abs(Decimal(theirs)) / 10**18 or abs(Decimal(theirs)) < Decimal("1e-4931")
    return struct.pack("f" if size == "4" else "d", float(ours)) == struct.pack("f" if size == "4" else "d", float(theirs))


def agrees(ours: str, theirs: str) -> bool:
    if theirs.startswith("bits "):
        return int(ours) % 2**128 == int(theirs.split()[1])
    if theirs.startswith("float "):
        return floats_agree(ours, *theirs.removeprefix("float ").rsplit(" ", 1))
    return ours == theirs or (theirs.endswith("*") and ours.startswith(theirs[:-1]))


def record(stepdiff: str, workload: Workload, module: Path, addresses: list[int]) -> dict[int, list[dict]]:
    probes = [word for address in addresses for word in ("--probe", f'process("{module}").statement({address:#x})')]
    environment = [f"{name}={text}" for name, text in ENVIRONMENT.items()]
    recorder = ["env", "-i", *environment, "setarch", "-R", stepdiff, "record", "-o", "trace", *probes]
    run([*QUIETLY, *recorder, "--", *workload.command])
    hits = defaultdict(list)
    with subprocess.Popen([stepdiff, "show", "--json", "trace"], stdout=subprocess.PIPE) as shown:
        for line in shown.stdout or []:
            if (address := re.search(rb'"address":"(\w+)"', line)) and len(hits[int(address[1], 16)]) < HITS:
                hits[int(address[1], 16)].append(json.loads(line))
    return hits


def ask_gdb(workload: Workload, module: Path, addresses: list[int], randomise: bool) -> dict[int, list[tuple]]:
    job = {"module": str(module), "addresses": addresses, "hits": HITS, "randomise": randomise}
    Path("job.json").write_text(json.dumps({**job, "environment": ENVIRONMENT, "output": "gdb.json"}))
    gdb = ["gdb", "-nx", "-batch", "-iex", "set auto-load python-scripts off", "-x", HERE / "gdb_oracle.py"]
    run([*QUIETLY, *gdb, "--args", *workload.command])
    hits = defaultdict(list)
    for line in Path("gdb.json").read_text().splitlines():
        address, function, variables = json.loads(line)
        hits[address].append((function, variables))
    return hits


def compare(text: str, theirs: Scalars, again: Scalars | None, count: Counter[str]) -> str | None:
    """Counts one variable, and describes its first unexplained disagreement."""
    ours = {path: scalar for path, scalar in scalars(text).items() if scalar != "?"}
    readable = {path: texts for path, texts in theirs.items() if texts}
    is_read = bool(ours) or "{...}" in text
    count["stepdiff reads"] += is_read
    count["gdb reads"] += bool(readable)
    count["only gdb"] += bool(readable) and not is_read
    common = [path for path in ours if path in readable]
    count["variables"] += bool(common)
    count["scalars"] += len(common)
    differing = [path for path in common if not any(agrees(ours[path], wanted) for wanted in readable[path])]
    stable = [path for path in differing if again is not None and again.get(path) == readable[path]]
    count["varying"] += len(differing) - len(stable)
    count["unexplained"] += len(stable)
    return f"{stable[0]} is {ours[stable[0]]}, and for gdb {readable[stable[0]]}" if stable else None


def check(stepdiff: str, workload: Workload, sample: int) -> Counter[str]:
    if workload.source:
        Path("host.c").write_text(workload.source)
        run(["gcc", "-w", "-o", workload.command[0], "host.c", workload.module])
    workload.command[0] = os.path.abspath(workload.command[0])
    module, count = workload.module.resolve(), Counter[str]()
    addresses = statement_addresses(module)
    ours = record(stepdiff, workload, module, random.Random(1).sample(addresses, min(sample, len(addresses))))
    theirs, again = (ask_gdb(workload, module, sorted(ours), randomise) for randomise in (False, True))
    for address, events in ours.items():
        for hit, (event, (function, variables)) in enumerate(zip(events, theirs[address])):
            if event["function"].strip("_") not in (function or ""):
                continue
            repeated = again[address][hit][1] if hit < len(again[address]) else {}
            for name in variables.keys() - {"__func__", "__FUNCTION__", "__PRETTY_FUNCTION__"}:
                problem = compare(event["vars"].get(name, "?"), variables[name], repeated.get(name), count)
                if problem:
                    print(f"{workload.name} {address:#x} {function}, hit {hit + 1}: {name}{problem}", file=sys.stderr)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stepdiff", nargs="?", type=Path, default=HERE.parent / "target/release/stepdiff")
    parser.add_argument("--sample", type=int, help="addresses to draw from each module")
    parser.add_argument("--only", help="glibc, Lua, binutils or CPython")
    options = parser.parse_args()
    stepdiff = str(options.stepdiff.resolve())
    with scratch():
        chosen = [workload for workload in workloads() if options.only in (None, workload.name)]
        counts = {workload.name: check(stepdiff, workload, options.sample or workload.sample) for workload in chosen}
    total = counts["all"] = sum(counts.values(), Counter[str]())
    columns = {
        "variables": "Variables compared",
        "scalars": "Scalars in them",
        "varying": "Vary from run to run",
        "unexplained": "Unexplained",
        "stepdiff reads": "stepdiff reads",
        "gdb reads": "gdb reads",
        "only gdb": "Only gdb reads",
    }
    table(["Module", *columns.values()], [[name, *(f"{count[key]:,}" for key in columns)] for name, count in counts.items()])
    return int(total["unexplained"] > 0 or total["variables"] == 0 or total["stepdiff reads"] < total["gdb reads"])


if __name__ == "__main__":
    sys.exit(main())
