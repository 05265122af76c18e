"""An object server that writes into, and reads from, its clients' memory.

For a whole program, see docs/how-to/objects.md. For the rules, see docs/explanation/objects.md.

- `_client.py`, `_service.py`: the two ends. `_wire.py`, `_errors.py`: the RPC methods between them.
- `_visit.py`: the objects that one client holds open. `_frozen.py`: noticing that it has frozen.
- `_store.py`: what a store must do. `_memory.py` and `_directory.py` are the two stores.
- `_folder.py`: safe access to a tree of files. `_scanning.py`: listing it.
- `_fd_budget.py`: running disk work in threads, within the limit on open files.
- `_mover.py`: moving bytes between disk and client. `_blank.py`: fresh memory.
- `_trees.py`: moving trees of local files, for fsspec and the commands.
"""

from ._client import ObjectClient, ObjectReader
from ._directory import DirectoryStore
from ._errors import ChangedError, RangeError, StoreError
from ._memory import MemoryStore
from ._service import ObjectService
from ._store import ObjectInfo

__all__ = [
    "ChangedError",
    "DirectoryStore",
    "MemoryStore",
    "ObjectClient",
    "ObjectInfo",
    "ObjectReader",
    "ObjectService",
    "RangeError",
    "StoreError",
]

ChangedError.__module__ = RangeError.__module__ = StoreError.__module__ = __name__
