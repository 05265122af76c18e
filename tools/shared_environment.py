"""The one virtual environment of the sessions that plain `nox` runs, for noxfile.py."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nox

TORCH = "torch==2.13.0"
TOOLS = "build", "griffelib", "import-linter", "mkdocs<2", "mkdocs-material", "ruff"
SYSTEM_PYTHON = "/usr/bin/python3"  # the only one that the distribution's pyverbs is built for

Run = Callable[..., object]


def _system_has_pyverbs() -> bool:
    check = [
        SYSTEM_PYTHON,
        "-c",
        "import sys, pyverbs, ensurepip; assert sys.version_info >= (3, 11)",
    ]
    return (
        bool(shutil.which(SYSTEM_PYTHON))
        and not subprocess.run(check, capture_output=True).returncode
    )


HAS_PYVERBS = _system_has_pyverbs()
PYTHON = SYSTEM_PYTHON if HAS_PYVERBS else sys.executable
_VENV_OPTIONS = ["--system-site-packages"] if HAS_PYVERBS else []
# For a session with an environment of its own.
WITH_SYSTEM_PYVERBS = {"python": PYTHON, "venv_params": _VENV_OPTIONS, "venv_backend": "venv"}


def enter(session: nox.Session) -> Run:
    """Bring the environment up to date, and give a `session.run` that runs programs in it."""
    folder = (session.cache_dir / f"shared-{_digest([PYTHON])}").resolve()
    session.env["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # only the small part that is imported is compiled

    def run(program: str, *arguments: object, **options: object) -> object:
        found = shutil.which(program, path=session.env["PATH"]) or program
        return session.run(found, *arguments, external=True, **options)

    if not (folder / "bin/pip").exists():
        run(PYTHON, "-m", "venv", *_VENV_OPTIONS, folder)
    pip = partial(run, "pip", "install", "--no-compile", silent=True)

    def build() -> None:
        for built in Path("aiordma").rglob("*.so"):  # or one would hide a `.py` that replaced it
            built.unlink()
        pip("--no-deps", "-e", ".")

    install = partial(pip, *_requirements())
    with ThreadPoolExecutor() as beside:  # one mostly waits for downloads, and the other compiles
        building = beside.submit(_unless_done, folder / "built", _inputs_of_the_build, build)
        _unless_done(folder / "installed", _requirements, install)
        building.result()
    return run


def _requirements() -> list[str]:
    project = nox.project.load_toml()["project"]
    for_tests = *project["optional-dependencies"]["test"], "jax", TORCH
    return [*project["dependencies"], *for_tests, *TOOLS]


def _inputs_of_the_build() -> list[str]:
    """The names of its outputs too, so that it runs again if they are deleted."""
    package = Path("aiordma")
    sources = [path for kind in ("*.h", "*.pxd", "*.pyx") for path in package.rglob(kind)]
    sources += [path for path in package.rglob("*.py") if path.with_suffix(".pxd").exists()]
    sources += Path("pyproject.toml"), Path("setup.py")
    return [*map(Path.read_text, sorted(sources)), *sorted(map(str, package.rglob("*.so")))]


def _unless_done(stamp: Path, inputs: Callable[[], list[str]], step: Callable[[], object]) -> None:
    if not stamp.exists() or stamp.read_text() != _digest(inputs()):
        step()
        stamp.write_text(_digest(inputs()))


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:8]
