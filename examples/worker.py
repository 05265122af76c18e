"""Take strings from a controller (see controller.py), and find it again whenever it restarts.

python examples/worker.py [ADDRESS]
"""

import asyncio
import random
import sys
from contextlib import suppress

import aiordma


async def work(conn: aiordma.Connection) -> None:
    jobs = conn.queue("jobs", str)
    async for job in jobs:
        print(f"got {job!r}", flush=True)
        await jobs.send(f"done: {job}")


async def main(address: str) -> None:
    delay = 0.05
    while True:
        try:
            async with aiordma.connect(address) as conn:
                print(f"connected over {conn.transport}", flush=True)
                delay = 0.05
                await work(conn)
            print("the controller finished", flush=True)
        except aiordma.AuthError:
            raise  # trying again cannot help
        except aiordma.BrokenError as error:
            print(f"lost the controller: {error}", flush=True)
        except aiordma.ConnectError:
            delay = min(2 * delay, 2)
        # Jitter keeps many workers from arriving at the same moment.
        await asyncio.sleep(delay * random.uniform(0.5, 1))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1"))
