"""A mixture-of-experts layer, and what its controller and workers agree on."""

import argparse
import asyncio
import signal

import msgspec
import torch

import aiordma
from aiordma import rpc, telemetry

WIDTH = 256
EXPERTS = 4


class Tokens(msgspec.Struct):
    expert: int
    hidden: torch.Tensor


# An expert has no state, so a call that a dying worker may have run can be made again.
FORWARD = rpc.Method("forward", Tokens, torch.Tensor, idempotent=True)


def label(expert: int) -> str:
    return f"expert-{expert}"


def load_expert(number: int) -> torch.nn.Module:
    """Seeded weights stand in for a checkpoint, so that replicas agree."""
    torch.manual_seed(number)
    layers = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU(), torch.nn.Linear(4 * WIDTH, WIDTH)
    return torch.nn.Sequential(*layers).requires_grad_(False)


def load_router() -> torch.nn.Module:
    torch.manual_seed(EXPERTS)
    return torch.nn.Linear(WIDTH, EXPERTS).requires_grad_(False)


async def forward(pool: rpc.Pool, router: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    """Send each token to its two best experts, and add up their answers by weight."""
    scores, chosen = router(hidden).topk(2)
    weights = scores.softmax(-1)

    async def share_of(expert: int) -> torch.Tensor:
        share = torch.zeros_like(hidden)
        rows, rank = torch.where(chosen == expert)
        if len(rows):
            answer = await pool.call(FORWARD, Tokens(expert, hidden[rows]), label=label(expert))
            share[rows] = weights[rows, rank, None] * answer
        return share

    return torch.stack(await asyncio.gather(*map(share_of, range(EXPERTS)))).sum(0)


def forward_locally(
    experts: list[torch.nn.Module], router: torch.nn.Module, hidden: torch.Tensor
) -> torch.Tensor:
    """The same layer in one process, with every expert run on every token."""
    logits = router(hidden)
    scores, chosen = logits.topk(2)
    gates = torch.zeros_like(logits).scatter(1, chosen, scores.softmax(-1))
    return sum(gates[:, [number]] * expert(hidden) for number, expert in enumerate(experts))


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--transport", choices=["shm", "verbs", "tcp"], help="default: the best")
    parser.add_argument("--threads", type=positive, default=1, help="calls a worker runs at once")
    parser.add_argument("--metrics-port", type=int, help="serve Prometheus metrics on loopback")
    return parser


def set_up(args: argparse.Namespace) -> tuple[aiordma.Config, asyncio.Event]:
    """Returns the settings, and an event that Ctrl-C and SIGTERM set."""
    torch.set_num_threads(1)
    if args.metrics_port is not None:
        import prometheus_client

        prometheus_client.REGISTRY.register(telemetry.Collector())
        server, _ = prometheus_client.start_http_server(args.metrics_port, "127.0.0.1")
        print(f"Metrics at http://127.0.0.1:{server.server_port}/metrics", flush=True)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return aiordma.Config(**{"transports": args.transport} if args.transport else {}), stop
