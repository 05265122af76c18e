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
    remote: aiordma.RemoteBuffer
    detail: bytes


# It yields once, and the grant lasts until the stream is left. Without a loan it yields nothing.
BORROW = rpc.Stream("aiordma.lending.borrow", Claim, Lent)
RENEW = rpc.Method("aiordma.lending.renew", list[Claim], None)
RELEASE = rpc.Method("aiordma.lending.release", Claim, None)
