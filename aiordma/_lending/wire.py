"""The calls between a `Borrower` and a `Lender`."""

import secrets

import msgspec

import aiordma
from aiordma import rpc


def new_ticket() -> str:
    return secrets.token_hex(16)


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int
    run: str  # tells the lender from a later one on the same port


class Claim(msgspec.Struct):
    run: str
    ticket: str


class Lent(msgspec.Struct):
    remote: aiordma.RemoteBuffer | None  # None if the loan has ended, or never began
    detail: bytes = b""


BORROW = rpc.Method("aiordma.lending.borrow", Claim, Lent)
RENEW = rpc.Method("aiordma.lending.renew", Claim, None)
RELEASE = rpc.Method("aiordma.lending.release", Claim, None)
