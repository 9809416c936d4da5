#!/usr/bin/env python3
"""Attaches to nginx under load and leaves it, over and over, and checks that it comes to no harm. Needs root.

    bench/nginx.py [STEPDIFF [ROUNDS [ENGINE...]]]

By default each engine is tried. One stops early, and says how far it got, after ENGINE_SECONDS.
"""

import http.client
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import harness

ENGINES = ["ptrace", "rewrite", "uprobe"]
ENDINGS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
PATIENCE = 60
ENGINE_SECONDS = 1800
PAGE = b"stepdiff soak\n" * 300
NGINX_CONF = """daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
  access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp;
  scgi_temp_path tmp;
  server {{ listen 127.0.0.1:{port}; root {root}; }}
}}
"""
# A service gives its pid, the flags that say what to trace, and a check that raises if it is unwell.
Service = tuple[int, list[str], Callable[[], None]]


class Harm(Exception):
    pass


def status(pid: int, field: str) -> str:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(field + ":"))


def snapshot(pid: int) -> list[object]:
    """The code of the process, and what it does with signals."""
    parts: list[object] = [status(pid, "SigCgt"), status(pid, "SigIgn")]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if " r-xp " in line:
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                parts.append((line, os.pread(memory.fileno(), end - start, start)))
    return parts


def read_line(fd: int, what: str) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if not select.select([fd], [], [], PATIENCE)[0]:
            raise Harm(f"{what} hangs")
        if not (byte := os.read(fd, 1)):
            raise Harm(f"{what} has ended")
        line += byte
    return line


@contextmanager
def nginx() -> Iterator[Service]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    Path("index.html").write_bytes(PAGE)
    Path("nginx.conf").write_text(NGINX_CONF.format(port=port, root=Path.cwd()))
    failures: list[str] = []
    served, done = threading.Event(), threading.Event()

    def load() -> None:
        while not done.wait(0.002):
            try:
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
                for _ in range(3):
                    connection.request("GET", "/")
                    if connection.getresponse().read() != PAGE:
                        failures.append("a wrong page")
                connection.close()
            except (OSError, http.client.HTTPException) as error:
                failures.append(repr(error))
            served.set()

    def check() -> None:
        served.clear()
        if not served.wait(PATIENCE) or failures:
            raise Harm(f"a request failed: {failures[:1]}")

    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "error.log"]) as child:
        clients = [threading.Thread(target=load) for _ in range(2)]
        try:
            # It writes this once it has the port, and ends if another has taken that.
            while not Path("nginx.pid").exists():
                if child.poll() is not None:
                    sys.exit("nginx did not start")
                time.sleep(0.01)
            for client in clients:
                client.start()
            # Debian's nginx is stripped, but exports its functions to its modules.
            yield child.pid, ["--probe", 'process.function("ngx_*").call'], check
        finally:
            done.set()
            for client in filter(threading.Thread.is_alive, clients):
                client.join()
            child.kill()
            child.wait()
            Path("nginx.pid").unlink(missing_ok=True)


def one_round(stepdiff: str, engine: str, service: Service, ending: signal.Signals) -> None:
    pid, flags, check = service
    command = [stepdiff, "record", "-o", "trace", "--engine", engine, "--pid", str(pid), *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, bufsize=0) as tracer:
        assert tracer.stderr
        try:
            said = b""
            while b"ready:" not in said:
                said += read_line(tracer.stderr.fileno(), f"stepdiff, after {said!r},")
            time.sleep(random.uniform(0, 0.04))
            tracer.send_signal(ending)
            said += tracer.communicate(timeout=PATIENCE)[1]
        except subprocess.TimeoutExpired:
            raise Harm("stepdiff hangs") from None
        finally:
            tracer.kill()
    if ending in (signal.SIGINT, signal.SIGTERM) and tracer.returncode != 0:
        raise Harm(f"stepdiff exited with {tracer.returncode}: {said.decode()}")
    check()


def soak(stepdiff: str, engine: str, service: Service, endings: list[signal.Signals]) -> tuple[int, str]:
    pid, _, check = service
    check()
    before, deadline = snapshot(pid), time.monotonic() + ENGINE_SECONDS
    for done, ending in enumerate(endings):
        if time.monotonic() > deadline:
            return done, "none"
        try:
            one_round(stepdiff, engine, service, ending)
            if status(pid, "TracerPid") != "0" or status(pid, "State") in "Tt" or snapshot(pid) != before:
                raise Harm("it was not left as it was found")
        except Harm as harm:
            return done, f"after {ending.name}: {harm}"
    return len(endings), "none"


def main() -> None:
    stepdiff, rounds, wanted = harness.binary(), int(sys.argv[2]) if len(sys.argv) > 2 else 1000, sys.argv[3:]
    engines = [engine for engine in ENGINES if engine in wanted] or ENGINES
    rows = []
    with harness.scratch():
        for engine in engines:
            endings = [ENDINGS[turn % len(ENDINGS)] for turn in range(rounds)]
            with nginx() as service:
                done, harm = soak(stepdiff, engine, service, endings)
            rows.append(["nginx", engine, f"{done} of {len(endings)}", harm])
            print(*rows[-1], sep=", ", file=sys.stderr)
    harness.table(["Target", "Engine", "Rounds", "Harm"], rows)
    sys.exit(any(row[3] != "none" for row in rows))


if __name__ == "__main__":
    main()
