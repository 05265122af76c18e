"""asyncio, uvloop and trio, behind one small interface.

- `driver.py`: the interface. `asyncio.py` and `trio.py` implement it, and `current.py` picks one.
- `signals.py`, `waiting.py`: flags, semaphores and other ways for tasks to wait for each other.
- `threads.py`: calls that would block the loop.
- `calls.py`, `opening.py`: wrappers for public calls.
- `ctrl_c.py`: keeping trio's `KeyboardInterrupt` out of the library.
"""

from .._base.catching import repeated_if_interrupted, sure_exit, within
from .._base.interruptions import forget_locals, is_cancellation, is_expected
from .._base.workers import OwnThread
from .calls import public_call
from .ctrl_c import protect_from_ctrl_c, unprotected
from .current import current_driver
from .driver import Driver, Signal, Stop, Waiters, nothing
from .signals import Flag
from .threads import call_off_loop, off_loop
from .waiting import Changes, Semaphore, despite_cancellation, run_all

__all__ = [
    "Changes",
    "Driver",
    "Flag",
    "OwnThread",
    "Semaphore",
    "Signal",
    "Stop",
    "Waiters",
    "call_off_loop",
    "current_driver",
    "despite_cancellation",
    "forget_locals",
    "is_cancellation",
    "is_expected",
    "nothing",
    "off_loop",
    "protect_from_ctrl_c",
    "public_call",
    "repeated_if_interrupted",
    "run_all",
    "sure_exit",
    "unprotected",
    "within",
]
