#!/usr/bin/env python3
"""Boots Debian 12's Linux 6.1 under qemu, without KVM or a network, and checks that stepdiff falls back cleanly.

That kernel has no uprobe_multi, and blocks PTRACE_SEIZE while fanotify holds an exec. Its package is downloaded and
unpacked, never installed. Needs qemu-system-x86, busybox-static and cpio.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import harness

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; cd /work
ready() { until grep -q ready: log; do sleep 1; done; }
events() { stepdiff show trace | grep -c 'seen = byte'; }
feed() { while sleep 0.2; do echo; done; }
report() { echo "@$1 $(tr '\\n' ' ')"; }

uname -r | report kernel
stepdiff doctor | report doctor
stepdiff record -o trace --engine uprobe -- ./brief 2>&1 | report named
for engine in ptrace rewrite; do
    stepdiff record -o trace --engine $engine -- ./brief 7 2> log
    stepdiff show trace | grep -c 'seen = number' | report $engine
done

feed | ./brief -1 & target=$!
sleep 1; stepdiff record -o trace --pid $target 2> log & tracer=$!
ready; sleep 3; kill $tracer; wait $tracer
{ cat log; echo events $(events); kill $target && echo alive; } | report auto

stepdiff record -o trace --name brief 2> log & tracer=$!
ready; ./script; feed | head -n 40 | ./brief -1; wait $tracer
{ cat log; echo events $(events); } | report waiting
poweroff -f
"""
CHECKS = [
    ("kernel", "it is the old kernel", r"^6\.1\."),
    ("doctor", "doctor finds no uprobes", r"engine uprobe +not available: uprobes need a kernel"),
    ("doctor", "doctor finds that an exec cannot be held", r"fanotify +not available: this kernel cannot attach"),
    ("named", "--engine uprobe is an error that says why", r"uprobes need a kernel"),
    ("ptrace", "the ptrace engine records", r"^1 "),
    ("rewrite", "the rewrite engine records", r"^1 "),
    ("auto", "auto falls back for a running process", r"using the rewrite engine.* events [1-9]\d* alive"),
    ("waiting", "waiting by name scans, and holds nothing up", r"may miss the start.* events [1-9]"),
]


def fetch_kernel() -> Path:
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-cloud-amd64"], text=True)
    package = re.search(r"linux-image-6\.1\.\S+", depends) or sys.exit("apt offers no Linux 6.1; run this on Debian 12")
    subprocess.run(["apt-get", "download", "-qq", package[0]], check=True)
    subprocess.run("dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x ./boot", shell=True, check=True)
    return next(Path("boot").glob("vmlinuz-*"))


def pack_root(stepdiff: str) -> None:
    root = Path("root")
    for folder in ["bin", "proc", "sys", "dev", "tmp", "work"]:
        (root / folder).mkdir(parents=True)
    for library in re.findall(r"/\S+", subprocess.check_output(["ldd", stepdiff], text=True)):
        subprocess.run(["cp", "--parents", library, root], check=True)
    shutil.copy(stepdiff, root / "bin/stepdiff")
    shutil.copy("/bin/busybox", root / "bin")
    source = shutil.copy(harness.HERE.parent / "tests/fixtures/waiting/brief.c", root / "work")
    moved = f"-fdebug-prefix-map={root.resolve()}="
    subprocess.run(["gcc", "-g", moved, Path(source).name, "-o", "brief"], cwd=root / "work", check=True)
    for name, text in [("init", INIT), ("work/script", "#!/bin/sh\n")]:
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc > ../initrd", shell=True, check=True, cwd=root)


def main() -> None:
    stepdiff = harness.binary()
    with harness.scratch():
        kernel = fetch_kernel()
        pack_root(stepdiff)
        machine = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "768", "-nic", "none", "-nographic"]
        boot = ["-no-reboot", "-kernel", str(kernel), "-initrd", "initrd", "-append", "console=ttyS0 quiet panic=-1"]
        run = subprocess.run(["timeout", "500", *machine, *boot], stdin=subprocess.DEVNULL, capture_output=True)
    console = run.stdout.decode(errors="replace")
    reports = dict(re.findall(r"@(\w+) (.*)", console))
    rows = [[title, "yes" if re.search(pattern, reports.get(key, "")) else "NO"] for key, title, pattern in CHECKS]
    harness.table(["On Linux 6.1", "Holds"], rows)
    if any(holds == "NO" for _, holds in rows):
        sys.exit(console)


if __name__ == "__main__":
    main()
