"""What mypy tells a user."""

import re

from ..support.programs import run

PROGRAM = """
from aiordma import rpc

LENGTH = rpc.Method("length", str, int)
PING = rpc.Method("ping", None, str)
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
"""


def test_mypy_knows_a_calls_request_and_reply(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = run("-m", "mypy", f"--cache-dir={tmp_path}", program, status=1).stdout
    wrong = [n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")]
    assert sorted({int(n) for n in re.findall(r":(\d+): error", output)}) == wrong, output
