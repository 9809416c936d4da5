#!/usr/bin/env python3
"""What a script costs: for each hit under each engine, and to attach."""

import signal
import subprocess
import time

from harness import HERE, best, binary, run, scratch, table

EVERY_LINE = 'probe process("./hot").statement("*@*:*")'
SCRIPTS = {
    "print `pid()` and `pp()`": EVERY_LINE + ' {println (pid(), " ", pp())}',
    "also print `$$vars$`": EVERY_LINE + ' {println (pid(), " ", pp(), " ", $$vars$)}',
    "count by `pp()`": f"global hits {EVERY_LINE} {{ hits[pp()]++ }}",
}
ROUNDS = {"ptrace": 200, "rewrite": 5000}


def nanos_a_hit(stepdiff: str, engine: str, script: str, hits_a_round: float) -> float:
    """Start-up is taken off by timing a run of one round too."""
    seconds = [
        best([stepdiff, "--engine", engine, "-e", script, "-o", "log", "-c", f"./hot {rounds}"]).seconds
        for rounds in (1, 1 + ROUNDS[engine])
    ]
    return (seconds[1] - seconds[0]) * 1e9 / (ROUNDS[engine] * hits_a_round)


def millis_to_attach(stepdiff: str, engine: str) -> float:
    """From starting stepdiff to its `ready` line."""
    script = 'probe process.function("main").return { println($return) }'
    with subprocess.Popen(["./hot", "2000000000"]) as target:
        try:
            start = time.perf_counter()
            command = [stepdiff, "--engine", engine, "-e", script, "-x", str(target.pid)]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
                assert tracer.stderr and any("ready" in line for line in tracer.stderr), "it never got ready"
                elapsed = time.perf_counter() - start
                tracer.send_signal(signal.SIGINT)
            return elapsed * 1e3
        finally:
            target.kill()


def main() -> None:
    stepdiff = binary()
    with scratch():
        run(["gcc", "-O2", "-g", "-o", "hot", HERE / "hot.c"])
        counted = run([stepdiff, "-e", f"global n {EVERY_LINE} {{ n++ }}", "-c", "./hot 1000"]).output
        hits_a_round = int(counted.rsplit(b"n=")[-1]) / 1000
        rows = []
        for name, script in SCRIPTS.items():
            slow, fast = (nanos_a_hit(stepdiff, engine, script, hits_a_round) for engine in ROUNDS)
            rows.append([name, f"{slow:,.0f}", f"{fast:,.0f}", f"{slow / fast:.0f}x"])
        table(["At every line, into a file", "ptrace, ns a hit", "rewrite, ns a hit", "Ratio"], rows)
        attaching = {engine: min(millis_to_attach(stepdiff, engine) for _ in range(5)) for engine in ("auto", *ROUNDS)}
        table(["Engine", "ms until attached"], [[engine, f"{millis:.0f}"] for engine, millis in attaching.items()])


if __name__ == "__main__":
    main()
