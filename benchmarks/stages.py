"""GPT-2 in one process and in two, and one hop of its hidden state. One torch thread each."""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiordma
from aiordma.pipeline import Pipeline, Stage

from .harness import Channel, Job, Latency, Side

MODEL = "openai-community/gpt2"
BALANCED = 9  # of twelve layers, since the head costs about as much as five
TOKENS = 40


def fetch_model() -> None:
    """For a caller that will then cut off the network."""
    import transformers

    transformers.GPT2LMHeadModel.from_pretrained(MODEL)


def _torch() -> Any:
    import torch

    torch.set_num_threads(1)
    return torch


@asynccontextmanager
async def _pipeline(side: Side, start: Callable[[], Any], kind: Any) -> AsyncIterator[Any]:
    if side.leads:
        async with Pipeline(side.swap(), kind) as pipeline:
            yield pipeline
        side.swap()
    else:
        async with aiordma.serve(Stage(start, kind), port=0) as server:
            side.swap(f"127.0.0.1:{server.port}")
            await asyncio.to_thread(side.swap)
        yield None


def generation(sequences: int, *, split: bool) -> Job:
    """Tokens a second. The unsplit model is the same code with every layer, in one process."""

    async def job(side: Side) -> float:
        if not (split or side.leads):
            return 0
        _torch()
        sys.path.insert(0, str(Path(__file__).parent.parent / "examples/pipeline"))
        from generate import Shard, Step, tokens

        async def one(pipeline: Any, sequence: int) -> int:
            return len([t async for t in tokens(shard, pipeline, [464, 3290], TOKENS, sequence)])

        async def measure(pipeline: Any) -> float:
            await one(pipeline, -1)
            began = time.perf_counter()
            counts = await asyncio.gather(*(one(pipeline, n) for n in range(sequences)))
            return sum(counts) / (time.perf_counter() - began)

        shard = (
            Shard(MODEL, end=BALANCED if split else None) if side.leads else Shard(MODEL, BALANCED)
        )
        if not split:
            return await measure(None)
        async with _pipeline(side, shard.start_for_driver, Step) as pipeline:
            return await measure(pipeline) if pipeline else 0

    return job


def token_time(*, split: bool) -> Job:
    async def job(side: Side) -> float:
        return 1e3 / (await generation(1, split=split)(side) or 1)

    return job


def through_a_stage(count: int) -> Job:
    """Microseconds there and back, through the stage's thread."""

    async def job(side: Side) -> float:
        torch, samples = _torch(), [0.0]
        hidden = torch.ones(1, 768)
        async with _pipeline(side, lambda: lambda item: item, torch.Tensor) as pipeline:
            for _ in range(count + count // 5 if pipeline else 0):
                began = time.perf_counter()
                await pipeline.run(hidden)
                samples.append(time.perf_counter() - began)
        return Latency.of(samples[-count:])

    return job


@asynccontextmanager
async def gloo(side: Side, size: int) -> AsyncIterator[Channel]:
    """Blocking calls into one preallocated tensor, which is its fastest."""
    torch, other = _torch(), int(side.leads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = max(folder, side.swap(folder)) + "/store"
        group = torch.distributed
        group.init_process_group("gloo", f"file://{store}", rank=1 - other, world_size=2)
        inbox = torch.empty(1, size)

        async def send(message: Any) -> None:
            group.send(message, other)

        async def recv() -> None:
            group.recv(inbox, other)

        yield Channel(send, recv, torch.ones(1, size))
        group.destroy_process_group()
        side.swap()
