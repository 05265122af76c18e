"""Local memory: checking it, keeping it alive, and pinning it for the transports.

- `buffer.py`: `Buffer`, `allocate` and `register`. `loan.py`: `borrow`, and memory in use.
- `views.py`: any array or tensor as flat bytes. `parts.py`: lists of them.
- `steps.py`: letting other tasks run during work on a long list.
- `finding.py`, `found.pyx`: which buffer each part lies in, and which to pin together.
- `dlpack.py`: the arrays of other libraries.
- `pins.py`: a buffer's registrations with devices. `shareable.py`: memory that shm can share.
- `reuse.py`: keeping pins between calls. `frees.pyx`: learning when their memory is freed.
- `blocks.py`: reused memory for large incoming messages. `reserve.py`: keeping it while idle.
- `spans.pyx`: a transfer's byte ranges. `autograd.py`: telling torch that a tensor was filled.
- `gpu.py`: all calls to CUDA. `staging.py`: copying GPU memory through host buffers.
"""

from .buffer import Buffer, allocate, register, scratch
from .loan import Loan, borrow

__all__ = ["Buffer", "Loan", "allocate", "borrow", "register", "scratch"]
