"""A trainer publishes its model after every few steps, and replicas follow it.

python examples/weights.py                          # all on this machine, with two replicas

On several that share no home folder, set AIORDMA_SECRET on the others to what `aiordma secret`
prints on the trainer's. Replicas may come and go at any time.

python examples/weights.py trainer 0.0.0.0:7471 --steps 100000
python examples/weights.py replica TRAINER:7471 --steps 100000
"""

import argparse
import subprocess
import sys
from contextlib import suppress

import torch

from aiordma import sync

EVERY = 50


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))


def loss_of(model: torch.nn.Module) -> torch.Tensor:
    x = torch.linspace(-3, 3, 512)[:, None]
    return torch.nn.functional.mse_loss(model(x), x.sin())


def report(role: str, step: int, model: torch.nn.Module) -> None:
    # The processes share one output, and an unbuffered print writes its `end` separately.
    print(f"{role}: step {step}, loss {loss_of(model).item():.6f}\n", end="", flush=True)


def train(publisher: sync.Publisher, steps: int) -> None:
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if step % EVERY == 0 or step == steps:
            publisher.publish(model, step)
            report("trainer", step, model)


def follow(address: str, steps: int) -> None:
    model, step = make_model(), 0
    with sync.Subscriber(address) as subscriber:
        while step < steps:
            step = subscriber.update(model)  # the newest, so a slow one skips some
            report("replica", step, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", nargs="?", choices=["all", "trainer", "replica"], default="all")
    parser.add_argument("address", nargs="?", default="127.0.0.1:7471")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.role == "replica":
        return follow(args.address, args.steps)
    with sync.Publisher(args.address if args.role == "trainer" else "127.0.0.1:0") as publisher:
        replica = __file__, "replica", f"127.0.0.1:{publisher.port}", f"--steps={args.steps}"
        count = 2 if args.role == "all" else 0
        replicas = [subprocess.Popen([sys.executable, *replica]) for _ in range(count)]
        train(publisher, args.steps)
        if any([process.wait() for process in replicas]):  # noqa: C419
            sys.exit("a replica failed")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
