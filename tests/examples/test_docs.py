"""Every `python` block in the docs is a whole program. What follows each `# ->` is its output."""

import re

import pytest

from ..support.programs import NO_NETWORK, ROOT, run

BLOCKS = {
    f"{page.relative_to(ROOT)}-{number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for number, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}
# A test that imports torch has "tensors" in its name.
IDS = [name + "-tensors" * ("import torch" in block) for name, block in BLOCKS.items()]


@pytest.mark.parametrize("block", BLOCKS.values(), ids=IDS)
def test_a_block_runs(block):
    assert run("-c", block).stdout.splitlines() == re.findall(r"# -> (.*)", block)


def test_the_readmes_fragments_move_a_cache_and_tensors():
    result = run("tests/support/readme_fragments.py", "README.md", wrapper=NO_NETWORK)
    assert result.stdout.splitlines() == ["the pages arrived", "the weights arrived"]
