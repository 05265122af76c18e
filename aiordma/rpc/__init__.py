"""Typed remote calls, and pools of workers.

For whole programs, see docs/how-to/worker-pool.md and docs/how-to/stream-tokens.md. For the rules,
see docs/explanation/rpc.md.

- `_method.py`, `_errors.py`: what both sides share. `_observe.py`: the hook for telemetry.
- `_client.py`, `_caller.py`: calling one worker. `_streams.py`: reading its streams.
- `_pool.py`, `_member.py`, `_routing.py`: calling many.
- `_service.py`: a worker's methods. `_responder.py`, `_interrupter.py`: running and cancelling
  them. `_producing.py`: running generators. `_threads.py`: running plain handlers.
- `_admission.py`: `max_calls`. `_backlog.py`: bounding the requests that wait for threads.
- `_turns.py`: keeping busy streams from holding up the loop.
- `_wire.py`: the messages. `_payload.py`, `_sending.py`: encoding and sending requests and replies.
- `_own_queues.py`: the queues of streams and large payloads.
"""

from ._client import Client
from ._errors import RemoteError, Unavailable
from ._member import Worker
from ._method import Context, Method, Stream, context
from ._pool import Pool
from ._service import Service

__all__ = [
    "Client",
    "Context",
    "Method",
    "Pool",
    "RemoteError",
    "Service",
    "Stream",
    "Unavailable",
    "Worker",
    "context",
]

RemoteError.__module__ = Unavailable.__module__ = __name__
