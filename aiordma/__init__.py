"""RDMA for async Python: typed queues and remote memory over verbs, shared memory or TCP."""

from ._buffer import Buffer, allocate, register
from ._census import statistics
from ._config import Config, VerbsConfig
from ._connect import connect, upgrade
from ._connection import Connection
from ._devices import Device, devices
from ._errors import (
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
from ._grants import Grant
from ._listener import Listener, listen
from ._queue import Queue
from ._remote import RemoteBuffer
from ._server import Server, serve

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

# Tracebacks then show the name to catch.
for _name in __all__:
    if isinstance(_public := globals()[_name], type) and issubclass(_public, Error):
        _public.__module__ = __name__
