#!/usr/bin/env python3
"""Boots Debian 12's Linux 6.1 under qemu, without KVM or a network, and checks what stepdiff does there.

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
ready() { until grep -qs ready: log; do sleep 1; done; }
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

catch() {
    rm log; stepdiff record -o trace --name $1 --count $2 --function early 2> log & tracer=$!
    ready; ./starter ./$3 $(($2 / 10)); unnoticed=$?
    sleep 5; kill $tracer 2> /dev/null; wait $tracer
    echo starter $unnoticed caught $(stepdiff show trace | grep -c 'seen = 1'); cat log
}
catch brief 200 brief | report dynamic
catch static 200 static | report static
catch static 20 script | report script
poweroff -f
"""
CHECKS = [
    ("kernel", "it is the old kernel", r"^6\.1\."),
    ("doctor", "doctor finds no uprobes", r"engine uprobe +not available: uprobes need a kernel"),
    ("doctor", "doctor finds that an exec can be held", r"fanotify +available"),
    ("named", "--engine uprobe is an error that says why", r"uprobes need a kernel"),
    ("ptrace", "the ptrace engine records", r"^1 "),
    ("rewrite", "the rewrite engine records", r"^1 "),
    ("auto", "auto falls back for a running process", r"using the rewrite engine.* events [1-9]\d* alive"),
    ("dynamic", "--name catches 200 of 200 programs that exit at once", r"^starter 0 caught 200 "),
    ("static", "and 200 of 200 that are linked statically", r"^starter 0 caught 200 "),
    ("script", "and 20 of 20 that are a script's interpreter", r"^starter 0 caught 20 "),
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
    for source in ["brief.c", "starter.c"]:
        shutil.copy(harness.HERE.parent / "tests/fixtures/waiting" / source, root / "work")
    moved = f"-fdebug-prefix-map={root.resolve()}="
    for build in ["brief.c -o brief", "brief.c -static -o static", "starter.c -pthread -o starter"]:
        subprocess.run(["gcc", "-g", moved, *build.split()], cwd=root / "work", check=True)
    for name, text in [("init", INIT), ("work/script", "#!/work/static\n")]:
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc > ../initrd", shell=True, check=True, cwd=root)


def main() -> None:
    stepdiff = harness.binary()
    with harness.scratch():
        kernel = fetch_kernel()
        pack_root(stepdiff)
        machine = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "768", "-nic", "none"]
        machine += ["-nographic", "-no-reboot"]
        boot = ["-kernel", str(kernel), "-initrd", "initrd", "-append", "console=ttyS0 quiet panic=-1"]
        run = subprocess.run(["timeout", "1500", *machine, *boot], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    console = run.stdout.decode(errors="replace")
    reports = dict(re.findall(r"@(\w+) (.*)", console))
    rows = [[title, "yes" if re.search(pattern, reports.get(key, "")) else "NO"] for key, title, pattern in CHECKS]
    harness.table(["On Linux 6.1", "Holds"], rows)
    if any(holds == "NO" for _, holds in rows):
        sys.exit(console)


if __name__ == "__main__":
    main()
