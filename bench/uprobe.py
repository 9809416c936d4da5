#!/usr/bin/env python3
"""What the uprobe engine costs: attaching and leaving 10,000 sites, and a hit against an empty uprobe. Needs root."""

import ctypes
import json
import os
import signal
import struct
import subprocess
import time
from pathlib import Path

import harness

HITS = 50_000
LOAD_ADDRESS = 0x400000
# Prints its own processor time for one call, in nanoseconds, at the best of five tries.
CALLER = f"""#include <stdio.h>
#include <time.h>
struct point {{ int x, y; }};
__attribute__((noinline)) void cheap(int turn, long total, const char *name, struct point *at, short kind, long limit) {{
    __asm__ volatile("cheap_site: nop" :: "r"(turn), "r"(total), "r"(name), "r"(at), "r"(kind), "r"(limit));
}}
static double now(void) {{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}}
int main(int argc, char **argv) {{
    struct point at = {{1, 2}};
    double best = 1e18;
    for (int try = 0; try < 5; try++) {{
        double start = now();
        for (int turn = 0; turn < {HITS // 5}; turn++)
            cheap(turn, 3L * turn, argv[0], &at, argc, try);
        double each = (now() - start) / {HITS // 5};
        best = each < best ? each : best;
    }}
    fprintf(stderr, "%f\\n", best);
}}
"""


def bpf(command: int, attributes: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.syscall(321, command, attributes, len(attributes))
    if fd < 0:
        raise OSError(ctypes.get_errno(), "bpf")
    return fd


def empty_uprobe(path: str, offset: int) -> int:
    """Links a program that only returns, and gives the link."""
    kept = [struct.pack("<QQ", 0xB7, 0x95), b"Dual MIT/GPL", path.encode(), struct.pack("<Q", offset)]
    buffers = [ctypes.create_string_buffer(data) for data in kept]
    code, licence, name, offsets = map(ctypes.addressof, buffers)
    kprobe, uprobe_multi = 2, 48
    program = bpf(5, struct.pack("<IIQQ44xI", kprobe, 2, code, licence, uprobe_multi))
    return bpf(28, struct.pack("<I4xI4xQQ16xI12x", program, uprobe_multi, name, offsets, 1))


def nanos_a_call(*prefix: str) -> float:
    runs = [subprocess.run([*prefix, "./caller"], check=True, capture_output=True, text=True) for _ in range(3)]
    return min(float(run.stderr.splitlines()[0]) for run in runs)


def hit_costs(stepdiff: str) -> None:
    Path("caller.c").write_text(CALLER)
    subprocess.run(["gcc", "-O2", "-g", "-no-pie", "caller.c", "-o", "caller"], check=True)
    symbols = subprocess.check_output(["nm", "caller"], text=True).splitlines()
    site = next(int(line.split()[0], 16) for line in symbols if line.endswith(" cheap_site"))
    link = empty_uprobe("caller", site - LOAD_ADDRESS)
    empty = nanos_a_call()
    os.close(link)
    rows = [["empty BPF program", f"{empty:.0f} ns", "", "1.00"]]
    for title, body in [("no values", "n++"), ("six variables, with a string and a structure", "last = $$vars$")]:
        script = f'global n, last probe process.statement("cheap@caller.c:5") {{ {body} }}'
        cost = nanos_a_call(stepdiff, "--engine", "uprobe", "-e", script, "-c")
        rows.append([f"stepdiff, {title}", f"{cost:.0f} ns", f"{cost - empty:.0f} ns", f"{cost / empty:.2f}"])
    harness.table(["A hit on a nop", "Cost", "Above empty", "Ratio"], rows)


def many_sites(stepdiff: str) -> None:
    body = "".join(f"    b = a * {line} + b;\n" for line in range(50))
    functions = "".join(f"int f{number}(int a, int b) {{\n{body}    return b;\n}}\n" for number in range(200))
    Path("wide.c").write_text(f"#include <unistd.h>\n{functions}int main(void) {{ char c; write(1, \"\\n\", 1); return read(0, &c, 1); }}\n")
    subprocess.run(["gcc", "-O0", "-g", "wide.c", "-o", "wide"], check=True)
    times = []
    with subprocess.Popen(["./wide"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout
        target.stdout.readline()
        for _ in range(3):
            start = time.perf_counter()
            command = [stepdiff, "record", "-v", "-o", "trace", "--engine", "uprobe", "--pid", str(target.pid)]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
                assert tracer.stderr
                said = ""
                while "ready:" not in said and (line := tracer.stderr.readline()):
                    said += line
                ready = time.perf_counter()
                tracer.send_signal(signal.SIGINT)
                tracer.communicate()
            times.append((ready - start, time.perf_counter() - ready))
    summary = json.loads(subprocess.check_output([stepdiff, "show", "--summary", "--json", "trace"]))
    assert not summary["skipped"], summary
    uprobes = next(line.split()[-2] for line in said.splitlines() if "/wide, at " in line)
    attach, leave = (f"{min(column):.2f} s" for column in zip(*times))
    harness.table(["Uprobes", "From start to ready", "From SIGINT to exit"], [[uprobes, attach, leave]])


if __name__ == "__main__":
    binary = harness.binary()
    with harness.scratch():
        many_sites(binary)
        hit_costs(binary)
