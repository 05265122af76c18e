"""Holds some experts, and works for a controller until Ctrl-C or SIGTERM."""

import asyncio
import sys

import layer
import torch

import aiordma
from aiordma import rpc


async def main() -> None:
    parser = layer.parser_for(__doc__)
    parser.add_argument("controller", help="its address")
    parser.add_argument("experts", type=int, nargs="+", choices=range(layer.EXPERTS))
    args = parser.parse_args()
    config, stop = layer.set_up(args)
    experts = {number: layer.load_expert(number) for number in args.experts}
    service = rpc.Service(labels=map(layer.label, experts))

    @service.handle(layer.FORWARD, threads=args.threads)
    def forward(tokens: layer.Tokens) -> torch.Tensor:
        torch.set_num_threads(1)  # each thread has its own setting, and this is not the main one
        return experts[tokens.expert](tokens.hidden)

    async def drain_when_told() -> None:
        await stop.wait()
        await service.shutdown(grace=10)

    draining = asyncio.create_task(drain_when_told())
    await service.join(args.controller, config=config)
    await draining


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (aiordma.Error, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
