"""At a listener: letting a client in only while there are file descriptors for it."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._base.errors import BusyError
from .._transports import sockets

OUT_OF_DESCRIPTORS = "the listener is out of file descriptors; raise `ulimit -n` there"
_HEADROOM = 4  # descriptors that must stay free, so that the listener can go on accepting


@contextmanager
def room_for_a_client() -> Iterator[None]:
    """Around a handshake. Raises `BusyError` if descriptors are short, before or during it.

    It holds one meanwhile, or a crowd's first sockets could leave none for their second ones.
    """
    try:
        with sockets.placeholder():
            with ExitStack() as probes:
                for _ in range(_HEADROOM):
                    probes.enter_context(sockets.placeholder())
            yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise BusyError(OUT_OF_DESCRIPTORS) from None
        raise
