"""The rules for compiled code, and that the docs name only files which exist."""

import re
import shutil
import subprocess
import sys

from ..support.programs import ROOT

PACKAGE = ROOT / "aiordma"


def test_cython_files_have_a_stub_and_no_coroutine_or_include():
    sources = sorted(PACKAGE.rglob("*.pyx"))
    assert sources and not list(PACKAGE.rglob("*.pxi"))
    for source in sources:
        assert source.with_suffix(".pyi").exists(), source
        assert not re.search(r"(?m)^\s*(async def|include) ", source.read_text()), source


def test_importing_a_clone_that_was_not_compiled_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "aiordma", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    command = sys.executable, "-c", "import aiordma"
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"{tmp_path}/aiordma is aiordma's source, which has not been compiled" in said


def test_the_docs_and_the_maps_of_folders_name_only_files_that_exist():
    folders = "aiordma", "benchmarks", "examples", "tests", "tools"
    files = [*ROOT.iterdir(), *(path for each in folders for path in (ROOT / each).rglob("*.p*"))]
    paths = "".join(f"{path}\n" for path in files)
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/explanation/*.md")]
    named = {
        name
        for page in [*pages, *PACKAGE.rglob("__init__.py")]
        for name in re.findall(r"\b\w[\w/]*\.(?:pyx?|px[di])\b", page.read_text())
    }
    assert len(named) > 300
    assert sorted(name for name in named if f"/{name}\n" not in paths) == []
