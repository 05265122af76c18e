"""Local memory as the transports see it."""

from .._base.raw import sealed_memfd
from .buffer import Buffer, allocate, borrow, register, scratch
from .loan import Loan

__all__ = ["Buffer", "Loan", "allocate", "borrow", "register", "scratch", "sealed_memfd"]
