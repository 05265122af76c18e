"""The object server as an fsspec file system: ``aiordma://host:port/key``, with nothing to import.

- `_filesystem.py`: fsspec's calls. `_blocking.py`: their blocking twins.
- `_options.py`: storage options. `_paths.py`: reading paths.
- `_servers.py`: connections, and errors. `_listing.py`: what a path or a pattern names.
- `_plans.py`: which file goes where in a copy. `_local.py`: its local side.
- `_transfers.py`: copying one file. `_removing.py`: removing and moving files.
- `_open.py`: a file that is being read or written, with async calls.
- `_read_file.py`, `_write_file.py`: the same, as blocking `io` objects.
"""

from ._filesystem import FileSystem

__all__ = ["FileSystem"]
