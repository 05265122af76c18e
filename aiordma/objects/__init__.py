"""An object server that writes into, and reads from, its clients' memory."""

from ._client import ObjectClient, ObjectReader
from ._directory import DirectoryStore
from ._errors import RangeError, StoreError
from ._memory import MemoryStore
from ._service import ObjectService
from ._store import ObjectInfo

__all__ = [
    "DirectoryStore",
    "MemoryStore",
    "ObjectClient",
    "ObjectInfo",
    "ObjectReader",
    "ObjectService",
    "RangeError",
    "StoreError",
]

RangeError.__module__ = StoreError.__module__ = __name__
