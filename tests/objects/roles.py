"""What the other process does."""

import anyio

from aiordma.objects import ObjectClient

from ..support.helpers import MIB


async def freeze_in_a_put(conn, pipe, in_parts):
    """Blocks its loop between two parts, or once it has told the server where to read."""

    async def parts():
        yield b"half"
        pipe.recv()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ObjectClient(conn).put, "k", parts() if in_parts else bytes(MIB))
        while in_parts or not conn.statistics().messages_sent:
            await anyio.lowlevel.checkpoint()
        pipe.recv()
