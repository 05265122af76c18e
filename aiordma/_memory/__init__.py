"""Local memory as the transports see it."""

from .._base.raw import sealed_memfd
from .buffer import Buffer, Loan, allocate, borrow, register, scratch

__all__ = ["Buffer", "Loan", "allocate", "borrow", "register", "scratch", "sealed_memfd"]
