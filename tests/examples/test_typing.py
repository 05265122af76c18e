"""What mypy tells a user."""

import re

from ..support.programs import run

PROGRAM = """
from collections.abc import AsyncIterator

from aiordma import rpc, sync

LENGTH = rpc.Method("length", str, int)
PING = rpc.Method("ping", None, str)
WORDS = rpc.Stream("words", str, str)
service = rpc.Service()

@service.handle(LENGTH)
async def length(text: str) -> int:
    return len(text)

@service.handle(PING, threads=1)
def ping(_: None) -> str:
    return ""

@service.handle(LENGTH)  # wrong
async def wrong(text: str) -> str:
    return text

async def main(client: rpc.Client, pool: rpc.Pool) -> None:
    right: int = await client.call(LENGTH, "abc")
    also: str = await pool.call(PING, None)
    reply: str = await pool.call(LENGTH, "abc")  # wrong
    await client.call(LENGTH, 5)  # wrong
    async with pool.stream(WORDS, "a b") as items:
        async for word in items:
            word + 1  # wrong

@service.handle(WORDS)
async def words(text: str) -> AsyncIterator[str]:
    yield text

def blocking(conn: sync.Connection, client: sync.Client) -> None:
    right: int = conn.queue("numbers", int).recv(timeout=1) + client.call(LENGTH, "abc")
    conn.queue("numbers", int).send("text")  # wrong
    sync.submit(client.call, LENGTH, "abc").result().upper()  # wrong
    with client.stream(WORDS, "a b") as items:
        for word in items:
            word + 1  # wrong
"""


def test_mypy_knows_a_calls_request_and_reply(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = run("-m", "mypy", f"--cache-dir={tmp_path}", program, status=1).stdout
    wrong = [n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")]
    assert sorted({int(n) for n in re.findall(r":(\d+): error", output)}) == wrong, output
