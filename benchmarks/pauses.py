"""A dict of tensors at a training loop's pace, beside the same back to back."""

import statistics
import time

import anyio

from .contenders import connection
from .harness import Job, Side

TENSORS, BYTES_EACH = 50, 3 << 20
PAUSE = 30


def state_dict(*, pause: float, into: bool) -> Job:
    """Milliseconds from the start of a `send` to the end of its `recv`, which is waiting."""

    async def job(side: Side) -> float:
        import torch

        state = {f"layer.{n}": torch.ones(BYTES_EACH // 4) for n in range(TENSORS)}
        async with connection(side, transports="shm") as conn:
            states, times = conn.queue("states", dict[str, torch.Tensor]), conn.queue("end", float)
            samples = []
            for wait in [0] * 3 + ([pause] if pause else [0] * 9):
                if side.leads:
                    await anyio.sleep(wait)
                    began = time.monotonic()
                    await states.send(state)
                    samples.append(await times.recv() - began)
                else:
                    state = await states.recv(into=state if into else None)
                    await times.send(time.monotonic())
            return 1e3 * statistics.median(samples[3:] or [0])

    return job
