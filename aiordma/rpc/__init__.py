"""Typed remote calls, and pools of workers."""

from ._client import Client
from ._errors import RemoteError, Unavailable
from ._member import Worker
from ._method import Context, Method, context
from ._pool import Pool
from ._service import Service

__all__ = [
    "Client",
    "Context",
    "Method",
    "Pool",
    "RemoteError",
    "Service",
    "Unavailable",
    "Worker",
    "context",
]

RemoteError.__module__ = Unavailable.__module__ = __name__
