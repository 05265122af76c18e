"""Wheels for other machines, and the build for aarch64, for noxfile.py."""

import platform
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import environments
import nox

CROSS_GCC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
FOR_CORE_TESTS = "hypothesis", "numpy", "pydantic", "pytest", "pytest-timeout", "pytest-xdist"
FOR_CORE_TESTS += "pyarrow", "trio"


def manylinux_wheel(session: nox.Session, python: str, source: Path) -> Path:
    """Built against an old glibc if that can be had. auditwheel finds the tag that it earns."""
    can_be_old = shutil.which("micromamba") and platform.machine() == "x86_64"
    compiler = environments.old_compiler(session) if can_be_old else {}
    with tempfile.TemporaryDirectory() as folder:
        session.run(python, "-m", "venv", folder, external=True)
        build = f"{folder}/bin/pip", "wheel", "-q", "--no-deps", "--no-cache-dir", "-w", folder
        session.run(*build, source, env=compiler, external=True)
        (built,) = Path(folder).glob("*.whl")
        session.run("auditwheel", "repair", "--strip", "-w", f"{folder}/done", built, silent=True)
        (repaired,) = Path(folder, "done").glob("*manylinux*.whl")
        wheel = Path(shutil.copy(repaired, source.parent))
    check_contents(session, wheel)
    return wheel


def check_contents(session: nox.Session, wheel: Path) -> None:
    names = zipfile.ZipFile(wheel).namelist()
    compiled = [name.partition(".")[0] for name in names if name.endswith(".so")]
    stubs = [f"{module}.pyi" for module in compiled if f"{module}.py" not in names]
    if missing := {"aiordma/py.typed", *stubs} - set(names):
        session.error(f"the wheel lacks {missing}")


def run_demo(session: nox.Session, python: str, origin: Path | str, *, with_compiler: bool) -> None:
    options, variables = ((), {}) if with_compiler else (("--only-binary=:all:",), {"CC": "false"})
    with tempfile.TemporaryDirectory() as elsewhere:
        session.run(python, "-m", "venv", elsewhere, external=True)
        for name, *arguments in (("pip", "install", "-q", *options, origin), ("aiordma", "demo")):
            program = "env", "-C", elsewhere, f"{elsewhere}/bin/{name}"  # away from this tree
            session.run(*program, *arguments, env=variables, external=True, silent=True)


@contextmanager
def emulated_aarch64(session: nox.Session) -> Iterator[str]:
    """Work in a cross-compiled copy of the tree, and give a Python that runs it under QEMU."""
    if not (shutil.which(CROSS_GCC) and shutil.which(QEMU)):
        session.skip("to enable: sudo apt-get install gcc-aarch64-linux-gnu qemu-user")
    version, settings = environments.VERSIONS[0], nox.project.load_toml()
    wanted = "--platform=linux-aarch64", "--no-py-pin", "--no-pyc", f"python={version}"
    prefix = environments.from_conda(session, "aarch64", *wanted).parent
    python = prefix / "bin/emulated"
    # `-0` makes this script `sys.executable`, so that child processes are emulated too.
    script = f'#!/bin/sh\nexec {QEMU} -L /usr/aarch64-linux-gnu -0 "$0" {prefix}/bin/python "$@"\n'
    python.write_text(script)
    python.chmod(0o755)
    foreign = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 26, 27, 28)]
    foreign += "--platform=manylinux2014_aarch64", "--only-binary=:all:", "--upgrade"
    foreign += [f"--target={prefix}/lib/python{version}/site-packages"]
    session.install(*foreign, *settings["project"]["dependencies"], *FOR_CORE_TESTS)
    session.install(*settings["build-system"]["requires"])
    cross = {
        "CC": f"{CROSS_GCC} -I{prefix}/include/python{version}",
        "LDSHARED": f"{CROSS_GCC} -shared",
        "SETUPTOOLS_EXT_SUFFIX": ".so",
    }
    with environments.in_a_copy(session) as copy:
        session.env["PYTHONPATH"] = str(copy)
        session.env["PYTHONDONTWRITEBYTECODE"] = ""
        session.run("python", "setup.py", "build_ext", "--inplace", env=cross, silent=True)
        yield str(python)
