"""examples/pipeline, against the unsplit model's own `generate`."""

import importlib
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import aiordma
from aiordma.pipeline import Pipeline, Stage, StageError

from ..support.programs import ROOT, run

MODEL, SCRIPT = "distilbert/distilgpt2", "examples/pipeline/generate.py"
PROMPTS = ["Remote memory is", "Once upon a time, a packet"]
pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/pipeline")
    return importlib.import_module("generate")


@pytest.fixture(scope="module")
def reference():
    """For each prompt: its tokens, the twelve that follow, and the whole text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, results = transformers.AutoModelForCausalLM.from_pretrained(MODEL), []
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**given, do_sample=False, max_new_tokens=12)[0].tolist()
        results.append((ids[:-12], ids[-12:], tokenizer.decode(ids)))
    return results


@asynccontextmanager
async def pipeline_of(example, shards):
    kind, address = example.Identity | example.Step, None
    async with AsyncExitStack() as stack:
        for shard in reversed(shards):
            stage = Stage(shard.start_for_driver, kind, next=address)
            address = (
                f"127.0.0.1:{(await stack.enter_async_context(aiordma.serve(stage, port=0))).port}"
            )
        yield await stack.enter_async_context(Pipeline(address, kind))


@pytest.mark.anyio
@pytest.mark.parametrize(
    "splits",
    [[5], [1, 2], *(pytest.param(each, marks=pytest.mark.long) for each in ([1], [3], [2, 5]))],
    ids=str,
)
async def test_split_tensors_give_the_unsplit_models_tokens(example, reference, splits):
    bounds = zip([None, *splits], [*splits, None], strict=True)
    first, *rest = shards = [example.Shard(MODEL, start, end) for start, end in bounds]
    assert sum(len(shard.blocks) for shard in shards) == 6 and not first.head

    async def check(sequence, prompt, expected, _):
        assert [t async for t in example.tokens(first, pipeline, prompt, 12, sequence)] == expected

    async with pipeline_of(example, rest) as pipeline, anyio.create_task_group() as tasks:
        await pipeline.run(first.identity)
        for sequence, case in enumerate(reference):
            tasks.start_soon(check, sequence, *case)


@pytest.mark.anyio
async def test_sides_whose_tensors_do_not_match_are_refused(example, tmp_path):
    import transformers

    tiny = transformers.GPT2Config(n_layer=4, n_embd=8, n_head=2)
    transformers.GPT2LMHeadModel(tiny).save_pretrained(tmp_path)
    secondary = example.Shard(MODEL, 3)
    for primary, text in [
        (example.Shard(MODEL, end=2), "--split-layer 3, and the side before it 2"),
        (example.Shard(str(tmp_path), end=3), f"it has {MODEL} .* the side before it {tmp_path}"),
    ]:
        async with pipeline_of(example, [secondary]) as pipeline:
            with pytest.raises(StageError, match=text):
                await pipeline.run(primary.identity)
    for bounds in [(None, 0), (None, 6), (0, None), (-1, None), (3, 3)]:
        with pytest.raises(ValueError, match=r"cannot split at layer -?\d: .* has 6 layers"):
            example.Shard(MODEL, *bounds)


@pytest.mark.parametrize(
    "role, says",
    [("both", "over shm"), pytest.param("primary", "local-only", marks=pytest.mark.long)],
)
def test_one_command_turns_tensors_into_text(reference, role, says, anyio_backend):
    result = run(SCRIPT, role, "--tokens=12", f"--prompt={PROMPTS[0]}")
    assert result.stdout == reference[0][2] + "\n"
    assert says in result.stderr and " on c" in result.stderr
