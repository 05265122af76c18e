"""Memory that is lent under a ticket, to whoever comes with it. Ray and vLLM carry the tickets.

It runs on asyncio, since both frameworks reach it through the loop thread of `aiordma.sync`.

- `lender.py`: the side that has the memory. `borrower.py`: the side that reads it.
- `wire.py`: what they say to each other. `spares.py`: memory for copies to lend.
"""

from .borrower import Borrower
from .lender import Lender
from .spares import Spares
from .wire import Address, new_ticket

__all__ = ["Address", "Borrower", "Lender", "Spares", "new_ticket"]
