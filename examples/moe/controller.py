"""Runs batches through a mixture-of-experts layer whose experts live in worker processes.

With no arguments it starts its own workers, with two replicas of each expert. Kill one to see
another take over.
"""

import argparse
import asyncio
import itertools
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import layer
import torch

import aiordma
from aiordma import rpc


@asynccontextmanager
async def local_workers(address: str, args: argparse.Namespace) -> AsyncIterator[list]:
    command = [sys.executable, Path(__file__).with_name("worker.py"), f"--threads={args.threads}"]
    command += [f"--transport={args.transport}"] if args.transport else []
    workers = []
    try:
        for number in range(args.workers):
            homes = {e: {e % args.workers, (e + 1) % args.workers} for e in range(layer.EXPERTS)}
            experts = [str(e) for e in homes if number in homes[e]] or [str(number % layer.EXPERTS)]
            # In a group of its own, so that Ctrl-C stops the controller first.
            worker = subprocess.Popen([*command, address, *experts], process_group=0)
            workers.append(worker)
            print(f"Worker {worker.pid} has experts {', '.join(experts)}", flush=True)
        yield workers
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            try:
                await asyncio.to_thread(worker.wait, 15)
            except subprocess.TimeoutExpired:
                worker.kill()


async def run_batches(pool: rpc.Pool, workers: list, args: argparse.Namespace) -> None:
    router = layer.load_router()
    experts = [layer.load_expert(number) for number in range(layer.EXPERTS)] if args.check else []
    while len(pool.workers) < len(workers):
        if any(worker.poll() is not None for worker in workers):
            raise OSError("a worker ended before it joined")
        await asyncio.sleep(0.05)
    await pool.wait_ready(count=len(workers))
    for number in range(layer.EXPERTS):
        await pool.wait_ready(layer.label(number))
    transports = " and ".join(sorted({worker.transport or "" for worker in pool.workers}))
    print(f"Every expert is ready, over {transports}", flush=True)
    reported, since = time.monotonic(), 0
    for step in range(1, args.steps + 1) if args.steps else itertools.count(1):
        hidden = torch.randn(args.batch, layer.WIDTH)
        output = await layer.forward(pool, router, hidden)
        if args.check:
            torch.testing.assert_close(output, layer.forward_locally(experts, router, hidden))
        if (seconds := time.monotonic() - reported) > 1 or step == args.steps:
            rate = (step - since) * args.batch / seconds
            checked = ", equal to one process" if args.check else ""
            print(f"Step {step}: {len(pool.workers)} workers, {rate:,.0f} tokens/s{checked}")
            sys.stdout.flush()
            reported, since = time.monotonic(), step


async def main() -> None:
    parser = layer.parser_for(__doc__)
    parser.add_argument("--listen", default="127.0.0.1:7471", help="where workers join")
    parser.add_argument("--workers", type=int, default=3, help="how many to start here; may be 0")
    parser.add_argument("--steps", type=int, default=1000, help="0 runs until stopped")
    parser.add_argument("--batch", type=layer.positive, default=32, help="tokens in a step")
    parser.add_argument("--check", action="store_true", help="compare with one process")
    args = parser.parse_args()
    config, stop = layer.set_up(args)
    host, _, port = args.listen.rpartition(":")
    async with (
        rpc.Pool(attempt_timeout=5, config=config) as pool,
        aiordma.serve(pool.admit, host, int(port), config=config) as server,
        local_workers(f"{host or '127.0.0.1'}:{server.port}", args) as workers,
    ):
        print(f"Workers can join on port {server.port}", flush=True)
        work, stopped = map(asyncio.create_task, (run_batches(pool, workers, args), stop.wait()))
        await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
        if not work.cancel():
            work.result()
    print("Stopped")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (aiordma.Error, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
