"""`python -m tests.fuzz TARGET CORPUS [libFuzzer's options]`. `nox -s fuzz` builds for it first."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["aiordma"]):
    from . import targets

target, corpus = getattr(targets, sys.argv.pop(1)), Path(sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.SEEDS[target]):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, atheris.instrument_func(target))
atheris.Fuzz()
