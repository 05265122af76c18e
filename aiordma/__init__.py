"""RDMA for async Python: typed queues and remote memory over verbs, shared memory or TCP.

This module exports the core. Only the names in the reference are public. Beside the errors that
each call lists, a bad argument or setting raises a plain `TypeError` or `ValueError`, and a call
from the wrong thread or loop raises `RuntimeError`.

aiordma logs through structlog, as `aiordma`. If the program has not configured structlog, warnings
and errors go to standard error and the rest is dropped.

The core's folders, from the top, each importing only those below it:
- `_connection`: connecting, listening and serving.
- `_queues`, `_remote_memory`: messages; and grants, reads and writes.
- `_session`: what those two share on one connection.
- `_transports`: shm, verbs and TCP.
- `_memory`: buffers, pinning and GPU memory.
- `_protocol`, `_rdma`, `_loop`: the wire format, RDMA devices, and event loops.
- `_base`: settings, errors and raw memory.
"""

import sys as _sys

from ._base.config import Config, VerbsConfig
from ._base.errors import (
    AccessError,
    AuthError,
    BrokenError,
    ClosedError,
    ConnectError,
    EndOfQueue,
    Error,
    MessageError,
    QueueEmpty,
    QueueFull,
    RegistrationError,
    RevokeError,
    TransferError,
)
from ._connection.connect import connect, upgrade
from ._connection.connection import Connection
from ._connection.listener import Listener, listen
from ._connection.server import Server, serve
from ._connection.statistics import statistics
from ._memory import Buffer, allocate, register
from ._protocol.descriptor import RemoteBuffer
from ._queues.queue import Queue
from ._rdma.listing import Device, devices
from ._remote_memory.grants import Grant

__all__ = [
    "AccessError",
    "AuthError",
    "BrokenError",
    "Buffer",
    "ClosedError",
    "Config",
    "ConnectError",
    "Connection",
    "Device",
    "EndOfQueue",
    "Error",
    "Grant",
    "Listener",
    "MessageError",
    "Queue",
    "QueueEmpty",
    "QueueFull",
    "RegistrationError",
    "RemoteBuffer",
    "RevokeError",
    "Server",
    "TransferError",
    "VerbsConfig",
    "allocate",
    "connect",
    "devices",
    "listen",
    "register",
    "serve",
    "statistics",
    "upgrade",
]

# Tracebacks then show the name to catch, and pickles name no private module.
for _name in __all__:
    if isinstance(_public := globals()[_name], type) and issubclass(_public, Error):
        _public.__module__ = __name__
for _public in (Config, RemoteBuffer, VerbsConfig):
    _public.__module__ = __name__

# The first release pickled those classes under these names.
for _name in ("_config", "_devices", "_remote"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
