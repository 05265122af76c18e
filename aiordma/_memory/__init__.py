"""Local memory: checking it, keeping it alive, and pinning it for the transports.

- `buffer.py`: `Buffer`, `allocate`, `register` and `borrow`. `loan.py`: a range in use.
- `views.py`: any array or tensor as flat bytes. `directory.py`: which buffer an address lies in.
- `pins.py`: a buffer's registrations with devices. `shareable.py`: memory that shm can share.
- `blocks.py`: reused memory for large incoming messages. `spans.pyx`: a transfer's byte ranges.
- `gpu.py`: all calls to CUDA. `staging.py`: copying GPU memory through host buffers.
"""

from .._base.raw import sealed_memfd
from .buffer import Buffer, allocate, borrow, register, scratch
from .loan import Loan

__all__ = ["Buffer", "Loan", "allocate", "borrow", "register", "scratch", "sealed_memfd"]
