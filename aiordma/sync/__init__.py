"""Blocking twins of the async calls, for threads and synchronous programs.

Each twin takes the arguments of its async call, and is described here only where it differs. `with`
replaces `async with`, `for` replaces `async for`, and `close` replaces `aclose`. Any thread may use
any of these objects, also under a running loop. GPU memory waits for the calling thread's CUDA
stream. docs/how-to/use-from-blocking-code.md has a whole program.

Each call that can wait takes `timeout`, and raises `TimeoutError`. A timeout, Ctrl-C or
`Future.cancel` is a cancellation, and keeps the same promises.

One *loop thread* runs the async calls, and so serves peers while the program computes. It starts at
first use, starts afresh in a forked child, and never holds up exit. It needs the GIL, which torch
and numpy release while they compute. It cannot run under gevent's or eventlet's monkey-patching.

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
