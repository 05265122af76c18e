"""The object server as an fsspec file system: ``aiordma://host:port/key``, with nothing to import.

For a whole program, see docs/how-to/files.md. For local files and links, see
docs/explanation/objects.md#files-on-the-client.

## Paths and errors

A folder exists while it has a key, so none is empty, and a name is never both a file and a folder.
Listings are not cached. `ls`, `glob`, `find`, `walk` and `du` pass over what cannot be an object,
such as a dangling link, and log a warning. An unreadable folder is an error.

Errors are those of files, such as `FileNotFoundError` and `IsADirectoryError`. If the server is
down or refuses the secret, `glob`, `exists` and the other calls raise `ConnectError`. Ctrl-C
cancels a call.

fsspec cuts a URL at each ``::``. So write an IPv6 address in full, as in
``aiordma://[0:0:0:0:0:0:0:1]:7471/key``, or give it as the option `host`.

A name that exists is never a pattern: beside ``r1.csv``, ``fs.cat("node1/r[1].csv")`` reads the
file with the brackets. A mapper's key is never a pattern either.

## Reading and writing

A file can seek, and it reads the version that it opened or raises `ChangedError`. A long `readinto`
goes straight into your memory. Short reads fetch up to `block_size` ahead, and less if those bytes
go unread.

A write shows all at once, and there is no appending. What is stored depends on how the file ends.
These rules hold in text mode and with compression too, and the first two also hold through
``simplecache::``.

- If the file is closed, all of it is stored.
- If its `with` ends by an exception, nothing is stored, so the old file stays.
- If it is dropped unclosed, as in ``pickle.dump(x, fs.open(url, "wb"))``, or is open when the
  program ends, it is stored only if that replaces nothing. Otherwise the old file stays, since the
  writer may have failed, and an error is logged.
- If it is from `open_async` and is never closed, nothing is stored, and an error is logged.

## Copying, moving and removing

`get`, `put` and `cp` follow fsspec's rules for where each file goes.

`mv` moves a source into the destination if that is a folder, and ``a/`` stands for what is in
``a``. Like `shutil.move`, it replaces a file only if you name that file as the destination. It
copies every file, and then removes the sources. If a source has been written meanwhile, it removes
none and raises `ChangedError`.

In `rm` and `mv`, a bracket is a wildcard only around a range, as in ``[0-9]``, so that removing
``r[1].csv`` twice cannot take ``r1.csv``. For any other bracket, write ``fs.rm(fs.glob(pattern))``.

`rm` and `mv` refuse ``aiordma://node1/``, which is what an unset variable gives. To remove every
object, write ``fs.rm("node1/*", recursive=True)``.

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
