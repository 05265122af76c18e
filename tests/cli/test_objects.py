"""`aiordma objects`, with single files."""

import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from ..support.helpers import MIB, noise, until
from ..support.programs import OBJECTS, cli, expect, serving, started


def test_files_and_pipes_go_there_and_back(tmp_path):
    (store := tmp_path / "store").mkdir()
    (tmp_path / "in").write_bytes(data := noise(40 * MIB + 1))
    with serving(store) as server:
        at = server.option
        cli("objects", "put", "a b/模型", tmp_path / "in", at)
        subprocess.run([*OBJECTS, "put", "pi\x1bpe", "-", at], input=data, check=True)
        subprocess.run([*OBJECTS, "put", "empty", "-", at], input=b"", check=True)
        assert cli("objects", "ls", at).stdout == "a b/模型\nempty\npi\\x1bpe\n"
        assert str(len(data)) in cli("objects", "ls", "-l", "a", at).stdout
        assert subprocess.check_output([*OBJECTS, "get", "pi\x1bpe", "-", at]) == data
        for key in ("a b/模型", "empty"):
            cli("objects", "get", key, tmp_path, at)
        assert ((tmp_path / "模型").read_bytes(), (tmp_path / "empty").read_bytes()) == (data, b"")
        cli("objects", "rm", "a b/模型", "empty", at)
        assert "no object 'empty'" in cli("objects", "rm", "empty", at, status=1).stderr
        server.terminate()
        assert server.wait() == 0
    assert os.listdir(store) == ["pi\x1bpe"]


def test_a_terminal_gets_a_progress_bar_and_a_read_only_server_refuses(tmp_path):
    (tmp_path / "k").write_bytes(bytes(MIB))
    ours, theirs = pty.openpty()
    with serving(tmp_path, "--read-only") as server, open(ours, "rb", 0) as terminal:
        subprocess.run([*OBJECTS, "get", "k", os.devnull, server.option], stderr=theirs, check=True)
        assert b"100%  1 MiB" in terminal.read(4096)
        refusal = cli("objects", "put", "k", os.devnull, server.option, status=1)
        assert "cannot put 'k': the store is read-only" in refusal.stderr
    os.close(theirs)


def is_writing(process, folder):
    with suppress(FileNotFoundError):
        return any(
            fd.readlink().parent == folder for fd in Path(f"/proc/{process.pid}/fd").iterdir()
        )


@pytest.mark.parametrize("victim", ["server", "client", "killed client"])
def test_a_failed_get_leaves_the_old_file_and_nothing_else(tmp_path, victim):
    (store := tmp_path / "store").mkdir()
    (out := tmp_path / "out").mkdir()
    (out / "k").write_text("old")
    with open(store / "k", "wb") as sparse:
        sparse.truncate(64 << 30)
    with serving(store) as server, started(*OBJECTS[1:], "get", "k", out, server.option) as client:
        anyio.run(until, lambda: is_writing(client, out))
        if victim == "server":
            server.kill()
        else:
            client.send_signal(signal.SIGTERM if victim == "client" else signal.SIGKILL)
        assert client.wait() == (-signal.SIGKILL if victim == "killed client" else 1)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"k": "old"}


def test_streams_are_appended_to_and_can_be_interrupted(tmp_path):
    (tmp_path / "k").write_bytes(bytes(MIB))
    (log := tmp_path / "log").write_bytes(b"precious")
    with serving(tmp_path) as server, open(log, "ab") as output:
        subprocess.run([*OBJECTS, "get", "k", "/dev/stdout", server.option], stdout=output)
        with started(*OBJECTS[1:], "get", "k", "-", server.option) as stalled:
            stalled.stdout.read(1)
            stalled.terminate()
            assert stalled.wait() == 1
    assert log.read_bytes() == b"precious" + bytes(MIB)


SILENT_LISTENER = """
import asyncio, aiordma

async def main():
    async with aiordma.serve(aiordma.Connection.wait_closed, port=0) as server:
        print("port", server.port, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["-m", "aiordma", "bench", "--listen", "127.0.0.1:0"], "runs `aiordma bench`"),
        (["-c", SILENT_LISTENER], "is it the right server?"),
    ],
    ids=["bench", "silent"],
)
def test_another_kind_of_listener_is_found_out(program, message):
    with started(*program) as listener:
        at = "--server=127.0.0.1:" + expect(listener, r"port (\d+)")[1]
        result = cli("objects", "ls", at, status=1, AIORDMA_CONNECT_TIMEOUT="2")
    assert message in result.stderr
