"""Builds of the package other than the usual one, for noxfile.py."""

import io
import os
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import nox

VERSIONS = ["3.11", "3.12", "3.13", "3.14"]
KINDS = [*VERSIONS, "conda", "gcc8", f"minimum-{VERSIONS[0]}", f"minimum-{VERSIONS[-1]}"]
# RHEL 8's compiler, with the oldest glibc that conda-forge builds against.
GCC8 = "gcc_linux-64=8", "sysroot_linux-64=2.17"
# For a build that is only checked. The flag must come last, to override those of setup.py.
UNOPTIMISED = {"CC": """sh -c 'exec cc "$@" -O0' cc""", "LDSHARED": "cc -shared"}


@contextmanager
def when_idle(run: Callable[..., object]) -> Iterator[Callable[..., object]]:
    """A `run` for builds beside the test VMs, which takes only the CPU time that those leave."""

    # Linux may share time equally between process sessions, and `nox -j` gives us one of our own.
    def renice_our_session(niceness: int) -> None:
        if os.getsid(0) == os.getpid():
            with suppress(OSError):
                Path("/proc/self/autogroup").write_text(str(niceness))

    renice_our_session(19)
    try:
        yield partial(run, "nice", "-n", "19")
    finally:
        renice_our_session(0)


def in_history(commit: str) -> bool:
    if not shutil.which("git"):
        return False
    return not subprocess.run(["git", "cat-file", "-e", commit], capture_output=True).returncode


def build_release(session: nox.Session, run: Callable[..., object], commit: str) -> Path:
    """A folder with the commit's built package in `site`, and its other files in `source`."""
    folder = (session.cache_dir / "releases" / commit).resolve()
    source, site, complete = folder / "source", folder / "site", folder / "complete"
    if not complete.exists():
        shutil.rmtree(folder, ignore_errors=True)
        archive = subprocess.check_output(["git", "archive", "--format=zip", commit])
        zipfile.ZipFile(io.BytesIO(archive)).extractall(source)
        install = "pip", "install", "--no-deps", "--target", site, source
        run(*install, env=UNOPTIMISED, silent=True)
        # Or programs that run in `source` would import these.
        for name in ("aiordma", "aiordma.egg-info", "build"):
            shutil.rmtree(source / name)
        complete.touch()
    return folder


@contextmanager
def in_a_copy(session: nox.Session) -> Iterator[Path]:
    """Work in a copy of the tree, so that no earlier build is reused and none is left here."""
    with tempfile.TemporaryDirectory() as folder:
        left_out = shutil.ignore_patterns(".*", "build", "*.so")
        shutil.copytree(".", folder, dirs_exist_ok=True, ignore=left_out)
        with session.chdir(folder):
            yield Path(folder)


def from_conda(session: nox.Session, name: str, *packages: str) -> Path:
    """The `bin` folder of a conda-forge environment, which is kept for the next run."""
    prefix = (session.cache_dir / name).resolve()
    if not (prefix / "bin").exists():
        if not shutil.which("micromamba"):
            session.skip(f"install micromamba, to get {' and '.join(packages)} from conda-forge")
        create = "micromamba", "create", "-qy", "-p", prefix, "--override-channels"
        session.run(*create, "-c", "conda-forge", *packages, external=True)
    return prefix / "bin"


def python_of(session: nox.Session, version: str, *, conda: bool = False) -> str:
    found = None if conda else shutil.which(f"python{version}")
    # A version manager's shim is on PATH even for a version that is not active.
    if (
        found
        and not subprocess.run([found, "-c", "import ensurepip"], capture_output=True).returncode
    ):
        return found
    return str(from_conda(session, f"python{version}", f"python={version}") / "python")


def old_compiler(session: nox.Session) -> dict[str, str]:
    gcc = from_conda(session, "gcc8", *GCC8) / "x86_64-conda-linux-gnu-gcc"
    # A function that the old glibc lacks would otherwise be found in this machine's.
    strict = "-Werror=implicit-function-declaration"
    return {"CC": f"{gcc} {strict}", "LDSHARED": f"{gcc} -shared"}


def _at_minimum(requirements: list[str]) -> list[str]:
    """Markers stay, so pip takes the minimum that is declared for its Python."""
    if unbounded := [text for text in requirements if ">=" not in text.partition(";")[0]]:
        raise ValueError(f"no minimum is declared for {unbounded}")
    return [text.replace(">=", "==", 1) for text in requirements]


@contextmanager
def installed(session: nox.Session, kind: str) -> Iterator[str]:
    """Install a copy of the tree as one of KINDS says, and give its Python."""
    compiler = {}
    if kind == "conda":
        base = python_of(session, VERSIONS[1], conda=True)
    elif kind == "gcc8":
        compiler = old_compiler(session)
        base = python_of(session, VERSIONS[0], conda=True)
    else:
        base = python_of(session, kind.removeprefix("minimum-"))
    with in_a_copy(session) as folder:
        session.run(base, "-m", "venv", ".venv", external=True)
        python = str(folder / ".venv/bin/python")
        install = python, "-m", "pip", "install", "-q", "--no-compile"
        requirements = []
        if kind.startswith("minimum"):
            settings = nox.project.load_toml()
            tools = _at_minimum(settings["build-system"]["requires"])
            session.run(*install, "wheel", *tools, external=True)
            extras = settings["project"]["optional-dependencies"]
            declared = [text for name in extras.keys() - {"test", "vllm"} for text in extras[name]]
            declared += settings["project"]["dependencies"]
            requirements = ["--no-build-isolation", *_at_minimum(declared)]
        session.run(*install, "-e", ".[test]", *requirements, env=compiler, external=True)
        yield python
