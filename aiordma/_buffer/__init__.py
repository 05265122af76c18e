"""Local memory as the transports see it."""

from .buffer import Buffer, Loan, allocate, borrow, register, scratch, sealed_memfd

__all__ = ["Buffer", "Loan", "allocate", "borrow", "register", "scratch", "sealed_memfd"]
