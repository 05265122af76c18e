"""Every Python block in the docs is a whole program. What follows each `# ->` is its output."""

import re

import pytest

from ..support.programs import NO_NETWORK, ROOT, run

BLOCKS = {
    f"{page.name}-{number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name):
    assert run("-c", BLOCKS[name]).stdout.splitlines() == re.findall(r"# -> (.*)", BLOCKS[name])


def test_the_readmes_fragments_move_a_cache_and_tensors():
    result = run("tests/support/readme_fragments.py", "README.md", wrapper=NO_NETWORK)
    assert result.stdout.splitlines() == ["the pages arrived", "the weights arrived"]
