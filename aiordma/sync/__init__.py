"""Blocking calls, for threads and synchronous programs. One loop thread runs the async API.

- `_connection.py`, `_queue.py`, `_server.py`, `_rpc.py`, `_objects.py`, `_weights.py`: the twins of
  the async classes. `_entered.py`: what several share.
- `_twin.py`: how a twin is made. `_future.py`: `submit`.
- `_call.py`: handing a call to the loop thread, and waiting for it. `_messages.py`: the shorter way
  of `send` and `recv`.
- `_thread.py`: the loop thread. `_gate.pyx`: where the other threads meet it.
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
