"""Send each line of standard input to a worker (see worker.py), and wait until it is done.

python examples/controller.py [ADDRESS]
"""

import asyncio
import sys

import aiordma


async def main(address: str) -> None:
    async with aiordma.listen(address) as listener:
        print(f"waiting for a worker on port {listener.port}", flush=True)
        conn = await listener.accept()
    async with conn:
        jobs = conn.queue("jobs", str)
        while line := await asyncio.to_thread(sys.stdin.readline):
            await jobs.send(line.rstrip("\n"))
            print(await jobs.recv(), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1"))
