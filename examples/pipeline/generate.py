"""Generate text with a GPT-2 that is split at a layer between a primary and a secondary.

    python examples/pipeline/generate.py both --split-layer 3
    python examples/pipeline/generate.py secondary --split-layer 3 --listen 0.0.0.0:7471
    python examples/pipeline/generate.py primary --split-layer 3 --peer HOST

For more stages, give a secondary --end-layer and --peer too.
"""

import argparse
import asyncio
import signal
import subprocess
import sys
from collections.abc import AsyncIterator

import torch
from shard import Identity, Shard, Step

import aiordma
from aiordma.pipeline import Pipeline, Stage


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def tokens(
    shard: Shard, pipeline: Pipeline | None, prompt: list[int], count: int, sequence: int = 0
) -> AsyncIterator[int]:
    """Greedy decoding. Run several at once to keep every stage busy."""
    state, cache = torch.tensor([prompt]), {}
    for _ in range(count):
        # On the loop, which has nothing else to do: the stages work meanwhile all the same.
        state = shard.forward(state, cache)
        if pipeline is not None:
            state = (await pipeline.run(Step(sequence, state))).hidden
        yield (token := state.item())
        if token == shard.config.eos_token_id:
            return


async def print_text(shard: Shard, pipeline: Pipeline | None, args: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids, shown = tokenizer.encode(args.prompt) or [shard.config.bos_token_id], 0
    if len(ids) + args.tokens > shard.config.n_positions:
        raise ValueError(
            f"{len(ids)} tokens of prompt and {args.tokens} more do not fit "
            f"the model's {shard.config.n_positions}"
        )
    async for token in tokens(shard, pipeline, ids.copy(), args.tokens):
        ids.append(token)
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd")  # a character can take several tokens
        print("".join(c for c in text[shown:] if c >= " " or c in "\n\t"), end="", flush=True)
        shown = len(text)
    print()


async def primary(shard: Shard, args: argparse.Namespace) -> None:
    say(f"Primary: {shard}")
    if args.peer is None:
        say("No --peer was given, so it runs local-only, with every layer here")
        return await print_text(shard, None, args)
    async with Pipeline(args.peer, Identity | Step) as pipeline:
        await pipeline.run(shard.identity)
        say(f"Connected to {args.peer} over {pipeline.transport}")
        await print_text(shard, pipeline, args)


async def secondary(shard: Shard, args: argparse.Namespace) -> None:
    say(f"Secondary: {shard}")
    stage, stop = Stage(shard.start_for_driver, Identity | Step, next=args.peer), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def attend(conn: aiordma.Connection) -> None:
        say(f"A driver connected over {conn.transport}")
        await stage(conn)

    async with aiordma.serve(attend, args.listen) as server:
        print(f"Listening on port {server.port}", flush=True)
        await stop.wait()


def both(shard: Shard, args: argparse.Namespace) -> None:
    command = [sys.executable, __file__, "secondary", "--listen=127.0.0.1:0"]
    command += [f"--model={args.model}", f"--split-layer={shard.end}", f"--threads={args.threads}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            if not (listening := child.stdout.readline()):
                raise OSError("the secondary did not start")
            args.peer = f"127.0.0.1:{listening.split()[-1]}"
            asyncio.run(primary(shard, args))
        finally:
            child.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["primary", "secondary", "both"], nargs="?", default="both")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--split-layer", type=int, default=3, help="the secondary's first layer")
    parser.add_argument(
        "--end-layer", type=int, help="a middle stage's end: its peer's first layer"
    )
    parser.add_argument("--peer", help="the next stage's address")
    parser.add_argument("--listen", default="127.0.0.1:7471", help="the secondary's address")
    parser.add_argument("--prompt", default="The fastest way to move data between machines is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--threads", type=int, default=1, help="torch's, in each process")
    args = parser.parse_args()
    if args.role == "secondary" and (args.peer is None) != (args.end_layer is None):
        parser.error("a middle stage needs both --peer and --end-layer")
    torch.set_num_threads(max(1, args.threads))
    if args.role == "secondary":
        asyncio.run(secondary(Shard(args.model, args.split_layer, args.end_layer), args))
    elif args.role == "both":
        both(Shard(args.model, end=args.split_layer), args)
    else:
        asyncio.run(primary(Shard(args.model, end=args.split_layer if args.peer else None), args))


if __name__ == "__main__":
    try:
        main()
    except (aiordma.Error, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
