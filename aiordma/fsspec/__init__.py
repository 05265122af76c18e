"""The object server as an fsspec file system: ``aiordma://host:port/key``, with nothing to import.

- `_filesystem.py`: paths, folders and whole files. `_servers.py`: connections, and errors.
- `_open.py`: a file that is being read or written. `_files.py`: the same, as blocking `io` objects.
"""

from ._filesystem import FileSystem

__all__ = ["FileSystem"]
