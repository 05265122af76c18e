"""Blocking calls, for threads and synchronous programs. One loop thread runs the async API.

- `_connection.py`, `_queue.py`, `_server.py`, `_rpc.py`, `_objects.py`, `_weights.py`: the twins of
  the async classes. `_entered.py`: what several share.
- `_thread.py`: the loop thread. `_future.py`: `submit`.
- `_call.pyx`: handing a call to that thread and waiting for it, with `_gate.pxi` and
  `_messages.pxi`.
"""

from ._connection import Connection, Grant, connect
from ._future import submit
from ._objects import ObjectClient, ObjectReader
from ._queue import Queue
from ._rpc import Client, Pool
from ._server import Listener, Server, listen, serve
from ._weights import Publisher, Subscriber

__all__ = [
    "Client",
    "Connection",
    "Grant",
    "Listener",
    "ObjectClient",
    "ObjectReader",
    "Pool",
    "Publisher",
    "Queue",
    "Server",
    "Subscriber",
    "connect",
    "listen",
    "serve",
    "submit",
]
