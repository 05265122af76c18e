"""What each release stored still opens: a server's folder, descriptor text, and pickles."""

import os
import random
import time
from contextlib import contextmanager
from pathlib import Path

from .builds import address_of

OBJECTS = {"empty": b"", "a b/模型/weights": random.Random(0).randbytes((9 << 20) + 1)}


@contextmanager
def serving(build, folder, *options):
    command = "-m", "aiordma", "objects", "serve", folder, "--listen", "127.0.0.1:0", *options
    with build.started(*command) as server:
        yield "--server=" + address_of(server), server


def partial_files(folder):
    return list(folder.glob(".aiordma-partial-*"))


def test_a_released_servers_folder_is_served_and_changed(old, new, tmp_path):
    (store := tmp_path / "store").mkdir()
    file = tmp_path / "file"
    with serving(old, store) as (at, server):
        for key, data in OBJECTS.items():
            file.write_bytes(data)
            old.cli("objects", "put", key, file, at)
        listing = old.cli("objects", "ls", "-l", at)
        with old.started("-m", "aiordma", "objects", "put", "cut short", "-", at) as putting:
            putting.stdin.write("x" * (40 << 20))  # more than the client holds back
            putting.stdin.flush()
            while not partial_files(store):  # it has no event; the test's timeout bounds this
                time.sleep(0.01)
            server.kill()
            server.wait()
    assert partial_files(store)

    with serving(new, store) as (at, _):
        assert not partial_files(store)
        assert new.cli("objects", "ls", at).splitlines() == sorted(OBJECTS)
        assert new.cli("objects", "ls", "-l", at) == listing
        for key, data in OBJECTS.items():
            new.cli("objects", "get", key, file, at)
            assert file.read_bytes() == data
        new.cli("objects", "put", "note", "-", at, input="from today")
        new.cli("objects", "rm", *OBJECTS, at)
    assert os.listdir(store) == ["note"]

    with serving(new, store, "--read-only") as (at, _):
        new.cli("objects", "rm", "note", at, statuses=(1,))
        assert new.cli("objects", "get", "note", "-", at) == "from today"


def test_pickles_and_descriptor_text_open(old, new, tmp_path):
    program, file = Path(__file__).with_name("stored.py"), tmp_path / "pickles"
    written = old.run(program, "write", file).split()
    assert new.run(program, "read", file).split() == written
    assert {"Config", "Device", "RemoteBuffer", "StageError"} < set(written)
