"""Where pickles of open files look for the function that opens them again."""

from ._read_file import reopen as _reopen

__all__ = ["_reopen"]
