"""The smallest whole program: a server and a client, in one process."""

import asyncio

import aiordma


async def shout(conn: aiordma.Connection) -> None:
    queue = conn.queue("chat", str)
    async for text in queue:
        await queue.send(text.upper())


async def main() -> None:
    async with (
        aiordma.serve(shout, "127.0.0.1", 0) as server,
        aiordma.connect("127.0.0.1", server.port) as conn,
    ):
        queue = conn.queue("chat", str)
        await queue.send("hello")
        print(await queue.recv(), "over", conn.transport)


if __name__ == "__main__":
    asyncio.run(main())
