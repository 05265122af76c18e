"""`stored.py write FILE` pickles a value of each public class, and `read FILE` loads them.

One build writes and another reads. Each value is stored with what a program could see of it.
"""

import asyncio
import errno
import importlib
import pickle
import pkgutil
import sys
from pathlib import Path
from typing import get_type_hints

import msgspec

import aiordma
from aiordma import objects, pipeline, rpc

HAS_WEIGHTS = "weights" in (module.name for module in pkgutil.iter_modules(aiordma.__path__))
MODULES = [aiordma, objects, pipeline, rpc]
MODULES += [weights := importlib.import_module("aiordma.weights")] if HAS_WEIGHTS else []
ARGUMENTS = {
    aiordma.RegistrationError: (errno.ENOMEM, "no room"),
    objects.StoreError: (errno.ENOSPC, "no room"),
    pipeline.StageError: (2, "node1:7471", "ValueError", "why"),
    rpc.RemoteError: ("ValueError", "why"),
}
ONLY_INSIDE_A_CALL = {rpc.Context}


def public_classes():
    for module in MODULES:
        yield from (x for x in map(vars(module).get, module.__all__) if isinstance(x, type))


async def descriptor():
    async with (
        aiordma.listen(port=0) as listener,
        aiordma.connect("127.0.0.1", listener.port) as conn,
        conn.expose(bytearray(100), "r") as grant,
    ):
        return grant.remote[10:30]


def device():
    """With no card here, it is made by hand from the classes that `devices()` would use."""
    port = get_type_hints(aiordma.Device)["ports"].__args__[0]
    gid = get_type_hints(port)["gids"].__args__[0]
    gids = (gid(1, "192.0.2.1", "RoCE v2", "eth0"),)
    return aiordma.Device("mlx5_0", "28.1", "PCI", (port(1, "ACTIVE", "Ethernet", 400, 0, gids),))


def open_file():
    import fsspec

    from aiordma import sync

    with sync.serve(objects.ObjectService(objects.MemoryStore()), port=0) as server:
        files = fsspec.filesystem("aiordma", config=aiordma.Config(spin=0.5))
        files.pipe(url := f"aiordma://127.0.0.1:{server.port}/a/b", b"0123456789")
        (file := files.open(url)).seek(3)
        return file


def values():
    verbs = aiordma.VerbsConfig(devices=("mlx5_0", "mlx5_1"), lanes=3, traffic_class=96)
    found = [verbs, aiordma.Config(transports=("tcp",), secret="s", queue_bytes=65536, verbs=verbs)]
    found += asyncio.run(descriptor()), device(), objects.ObjectInfo("a/b", 10, 1.5)
    state = {"state": "down", "labels": frozenset("a"), "in_flight": 2, "transport": None}
    found.append(rpc.Worker(address="node1:7471", error="why", **state))
    if HAS_WEIGHTS:  # which came with fsspec's files
        found += weights.Replica("node1:7471", 7), open_file()
    errors = [kind for kind in public_classes() if issubclass(kind, Exception)]
    found += [kind(*ARGUMENTS.get(kind, ["why"])) for kind in errors]
    structs = {kind for kind in public_classes() if issubclass(kind, msgspec.Struct)}
    assert not (missing := structs - ONLY_INSIDE_A_CALL - set(map(type, found))), missing
    return found


def seen(value, like=None):
    """With `like`, what another build saw of it, a field that has been added since is left out."""
    if isinstance(value, msgspec.Struct):
        names = like or value.__struct_fields__
        return {name: seen(getattr(value, name), like and like[name]) for name in names}
    if isinstance(value, tuple):
        return tuple(map(seen, value, like or [None] * len(value)))
    if isinstance(value, Exception):
        return type(value).__name__ + str(value) + repr([value.args, vars(value)])
    if isinstance(value, aiordma.RemoteBuffer):
        assert aiordma.RemoteBuffer.parse(like or str(value)) == value and len(value) == 20
        return str(value)
    if hasattr(value, "tell"):
        return f"{value.path} {value.size} {value.tell()} {value.fs.storage_options['config'].spin}"
    return value


if __name__ == "__main__":
    file = Path(sys.argv[2])
    if sys.argv[1] == "write":
        file.write_bytes(pickle.dumps([(value, seen(value)) for value in values()]))
    for value, expected in pickle.loads(file.read_bytes()):
        assert seen(value, expected) == expected, (value, expected)
        print(type(value).__name__)
