"""Run a shell command in a test VM, under QEMU, whose device ``rxe0`` is Soft-RoCE.

    python tools/guest.py 'ibv_devinfo'
    python tools/guest.py --second 'aiordma bench --listen $SELF' 'aiordma bench $PEER'

The VM shows this machine's files through a throw-away overlay, so virtual environments work
unchanged. Only what it writes under ``$OUT`` is kept. Its network reaches the second VM, if
there is one, and nothing else. It also has ``rxe1``, on a dummy interface, and two further
wires to the second VM, ``eth1`` and ``eth2``, which are down.

Between two VMs, the shell command ``meet`` waits until the other has called it too. It fails in
both if the command before it failed in either.
"""

import argparse
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = (
    "qemu-system-x86 busybox-static kmod cpio iproute2 "
    "ibverbs-providers ibverbs-utils perftest python3-pyverbs python3-venv python3-dev"
)
PROGRAMS = ("qemu-system-x86_64", "busybox", "depmod", "cpio", "rdma", "apt-get")
DRIVERS = (
    "virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay dummy veth macvlan sch_netem "
    "crc32_generic ib_uverbs rdma_ucm rdma_rxe"
)
BOOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aiordma-guest-2"
HOSTS = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, so never a real machine's
WIRES = 3
SECRET = secrets.token_hex()  # both VMs' user has it, as with a shared home

FIRST_STAGE = """\
#!/bin/busybox sh
/bin/busybox --install -s /bin
for driver in /drivers/*; do insmod "$driver"; done
share() { mkdir -p "$2"; mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000$3" "$1" "$2"; }
share host /lower ,ro,cache=loose
mkdir /rw /new; mount -t tmpfs rw /rw; mkdir /rw/data /rw/work
mount -t overlay overlay -o lowerdir=/lower,upperdir=/rw/data,workdir=/rw/work /new
share out /new/out
for pair in proc:proc sysfs:sys devtmpfs:dev tmpfs:dev/shm; do
    mkdir -p "/new/${pair#*:}"; mount -t "${pair%:*}" none "/new/${pair#*:}"
done
ln -s /proc/self/fd /new/dev/fd
exec switch_root /new /bin/bash "/out/.script$number"
"""


def missing_programs() -> list[str]:
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    return [name for name in PROGRAMS if not shutil.which(name, path=path)]


def shell(script: str, folder: Path) -> str:
    return subprocess.check_output(
        ["bash", "-euo", "pipefail", "-c", "PATH=$PATH:/usr/sbin:/sbin; " + script],
        cwd=folder,
        text=True,
    )


def prepare_boot_files() -> None:
    """Take the distribution's kernel, and pair it with an initrd that holds our drivers."""
    BOOT.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BOOT.parent) as name:
        work = Path(name)
        listing = shell("apt-cache depends linux-image-amd64", work)
        release = re.findall(r"Depends: linux-image-(\S+)", listing)[0]
        needed = shell(
            f"apt-get -qq -o APT::Sandbox::User=root download linux-image-{release};"
            f"dpkg-deb -x *.deb tree; depmod -b tree {release};"
            f"modprobe -d tree -S {release} --show-depends -a {DRIVERS}",
            work,
        )
        for folder in ("ram/bin", "ram/drivers", "boot"):
            (work / folder).mkdir(parents=True)
        # Numbered, so that the shell's glob loads each after those it depends on.
        for rank, driver in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", needed))):
            shutil.copy(work / driver, work / f"ram/drivers/{rank:03}-{Path(driver).name}")
        (work / "ram/init").write_text(FIRST_STAGE)
        shell(
            f"cp tree/boot/vmlinuz-{release} boot/kernel; cp $(command -v busybox) ram/bin;"
            "cd ram; chmod +x init; find . | cpio --quiet -o -H newc >../boot/initrd",
            work,
        )
        try:
            (work / "boot").rename(BOOT)
        except OSError:
            if not BOOT.exists():  # or else a VM started beside this one was quicker
                raise


def wire_script(wire: int) -> str:
    """Put ``ethN`` on top of a virtio interface that stays up, so that a dead link drops packets.

    Taking virtio's own down strands packets in the rings at both ends. Soft-RoCE waits 50 s for
    those when it destroys their queue pair, and the kernel can panic when they do leave.
    """
    return (
        f"ip link set eth{wire} name nic{wire} mtu 9000 addrgenmode none; ip link set nic{wire} up;"
        f" ip link add eth{wire} link nic{wire} mtu 1500 type macvlan mode passthru"
    )


def guest_script(number: int, command: str) -> str:
    kept = ("PATH", "HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "CI")
    variables = {name: os.environ[name] for name in kept if name in os.environ}
    variables |= {"SELF": HOSTS[number], "PEER": HOSTS[1 - number], "OUT": "/out"}
    return "\n".join([
        "export PATH=/usr/sbin:/usr/bin:/sbin:/bin",
        *map(wire_script, range(WIRES)),
        f"ip link set lo up; ip addr add {HOSTS[number]}/24 dev eth0; ip link set eth0 up",
        "rdma link add rxe0 type rxe netdev eth0",
        "ip link add spare type dummy; ip addr add 198.51.100.1/24 dev spare; ip link set spare up",
        "rdma link add rxe1 type rxe netdev spare",
        f"meet() {{ echo $? >/out/.met{number};"
        f" until [ -s /out/.met{1 - number} ]; do sleep 0.5; done; ! grep -qv '^0$' /out/.met?; }}",
        "export -f meet",
        "ulimit -l unlimited; ulimit -n 65536",
        "export XDG_CONFIG_HOME=/dev/shm/config; mkdir -p $XDG_CONFIG_HOME/aiordma",
        f"(umask 077; echo {SECRET} >$XDG_CONFIG_HOME/aiordma/secret)",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"export PATH=$PATH:/usr/sbin:/sbin; cd {shlex.quote(os.getcwd())}",
        f"bash -o pipefail -c {shlex.quote(command)} </dev/null 2>&1 | cat >/dev/hvc0",
        f"echo ${{PIPESTATUS[0]}} >/out/.exit{number}",
        "sync; echo o >/proc/sysrq-trigger; sleep 30",
    ])  # fmt: skip


def qemu_command(number: int, out: Path, sockets: Path, cores: int, kvm: bool) -> list[str]:
    options = [
        # KVM is opt-in: where it is nested, /dev/kvm can exist and the VM still never boot.
        ("-accel", "kvm" if kvm else "tcg,thread=multi"),
        # Emulated, five levels of page tables and copies by `rep movsb` cost an eighth more time.
        ("-cpu", "max,la57=off,erms=off,fsrm=off"),
        ("-smp", str(cores)),
        ("-m", "4096"),
        ("-display", "none"),
        ("-kernel", str(BOOT / "kernel")),
        ("-initrd", str(BOOT / "initrd")),
        ("-append", f"console=ttyS0 quiet panic=-1 mitigations=off number={number}"),
        ("-serial", f"file:{out}/.console{number}"),
        ("-device", "virtio-serial"),
        ("-chardev", "stdio,id=text,signal=off"),
        ("-device", "virtconsole,chardev=text"),
        ("-virtfs", "local,mount_tag=host,path=/,readonly=on,security_model=none,multidevs=remap"),
        ("-virtfs", f"local,mount_tag=out,path={out},security_model=none"),
    ]
    for wire in range(WIRES):
        ends = (
            f"local.type=unix,local.path={sockets}/{wire}-{number},"
            f"remote.type=unix,remote.path={sockets}/{wire}-{1 - number}"
        )
        mac = f"52:54:00:a1:0{wire}:0{number}"
        options += [
            ("-netdev", f"dgram,id=wire{wire},{ends}"),
            ("-device", f"virtio-net-pci,netdev=wire{wire},romfile=,mac={mac}"),
        ]
    return ["qemu-system-x86_64", "-nodefaults", "-no-reboot", *(w for o in options for w in o)]


def run(commands: list[str], out: Path | None, timeout: float, cores: int, kvm: bool) -> int:
    """Boot one VM for each command, and return the exit status of the first."""
    if not BOOT.exists():
        prepare_boot_files()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        out = (out or scratch / "out").resolve()
        out.mkdir(parents=True, exist_ok=True)
        for stale in (*out.glob(".exit?"), *out.glob(".met?")):
            stale.unlink()
        guests = []
        try:
            for number, command in enumerate(commands):
                script = guest_script(number, command)
                (out / f".script{number}").write_text(script)
                qemu = qemu_command(number, out, scratch, cores, kvm)
                guests.append(subprocess.Popen(qemu, stdin=subprocess.DEVNULL))
            guests[0].wait(timeout)
        except subprocess.TimeoutExpired:
            print(f"The guest was still running after {timeout:g} s.", file=sys.stderr)
        finally:
            for guest in guests:
                guest.kill()
                guest.wait()
        if (out / ".exit0").exists():
            return int((out / ".exit0").read_text())
        print((out / ".console0").read_text(errors="replace")[-4000:], file=sys.stderr)
        return 124


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", help="its exit status becomes this program's")
    parser.add_argument("--second", help="command for a second guest, stopped with the first")
    parser.add_argument("--out", type=Path, help="the folder behind $OUT")
    parser.add_argument("--timeout", type=float, default=1500, help="in seconds")
    parser.add_argument("--cores", type=int, help="for each guest")
    parser.add_argument("--kvm", action="store_true", help="faster, where KVM works")
    args = parser.parse_args()
    if missing := missing_programs():
        sys.exit(f"Missing {', '.join(missing)}. Run: sudo apt-get install {PACKAGES}")
    commands = [args.command, args.second] if args.second else [args.command]
    return run(commands, args.out, args.timeout, args.cores or 2 // len(commands), args.kvm)


if __name__ == "__main__":
    sys.exit(main())
