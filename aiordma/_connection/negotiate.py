"""From a stream to a connection: prove the secret, agree on limits, and try each transport."""

import errno
import hmac
import importlib
import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from .._base.errors import AuthError, ConnectError, ProtocolError
from .._base.log import address_text, log, printable
from .._base.raw import LONG_DOUBLE_DIGITS
from .._base.secret import Secret
from .._protocol.handshake import Hello, Keys, Proof, Terms
from .._session.session import Limits, Session
from .._session.shares import Share
from .._transports.handshake import Handshake, PeerDeclined
from .._transports.link import Declined, Link
from .connection import Connection

# Imported when first tried, so that a program pays only for the transports it uses.
_TRANSPORTS = {"shm": "shm.rendezvous", "verbs": "verbs.setup", "tcp": "tcp.setup"}

_warned_of: deque[str] = deque(maxlen=64)  # so that a process holding both ends warns once


@contextmanager
def as_connect_error(what: str) -> Iterator[None]:
    """Turn each way in which making a connection fails into `ConnectError`."""
    try:
        yield
    except ConnectError as error:
        raise type(error)(f"{what}: {error}") from None
    except (OSError, EOFError, ProtocolError, Declined) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = "; raise `ulimit -n`" if getattr(error, "errno", 0) == errno.EMFILE else ""
        raise ConnectError(f"{what}: {cause}{remedy}") from None


@contextmanager
def attempt(what: str, timeout: float) -> Iterator[None]:
    """Bound a handshake on a stream that is already open."""
    with anyio.move_on_after(timeout), as_connect_error(what):
        yield
        return
    raise ConnectError(f"{what}: {slow_handshake(timeout)}")


def slow_handshake(timeout: float) -> str:
    return (
        f"the handshake did not finish within connect_timeout ({timeout:g} s); "
        "is the other end aiordma, and is its loop running?"
    )


async def authenticate(handshake: Handshake, secret: Secret, peer: Hello | None = None) -> None:
    """Swap hellos, unless the `peer`'s has been read, and then proofs of the secret."""
    hello = Hello(secrets.token_bytes(32), handshake.initiator, secret.value is not None)
    await handshake.send(hello)
    peer = peer or await handshake.receive(Hello)
    if peer.initiator == hello.initiator:
        raise ConnectError(f"both ends have initiator={hello.initiator}; exactly one must be True")
    if peer.has_secret != hello.has_secret:
        raise _only_one_is_insecure(secret)
    first, second = (hello, peer) if handshake.initiator else (peer, hello)
    handshake.keys = keys = Keys(secret.value, first.nonce, second.nonce)
    ours, theirs = ("initiator", "acceptor") if handshake.initiator else ("acceptor", "initiator")
    # The initiator goes first, so that an unauthenticated client gets no proof from a listener
    # against which to test guesses of the secret.
    if handshake.initiator:
        await handshake.send(Proof(keys.token(ours)))
    try:
        proof = await handshake.receive(Proof)
    except AuthError:
        raise _secrets_differ(secret, handshake) from None
    if not hmac.compare_digest(proof.digest, keys.token(theirs)):
        await handshake.refuse("the secrets differ", "secret")
        raise _secrets_differ(secret, handshake)
    if not handshake.initiator:
        await handshake.send(Proof(keys.token(ours)))


def _secrets_differ(secret: Secret, handshake: Handshake) -> AuthError:
    remedy = secret.remedy(dials=handshake.initiator)
    return AuthError(f"the secrets differ, and this side's is {secret.origin}; {remedy}")


def _only_one_is_insecure(secret: Secret) -> AuthError:
    if secret.value is None:
        return AuthError(
            "the peer has a secret and this side has none, since insecure (or AIORDMA_INSECURE) "
            "is set; replace that with the peer's secret, which `aiordma secret` prints there"
        )
    return AuthError(
        f"the peer is set to be insecure, and this side has a secret, which is {secret.origin}; "
        f"instead of insecure, {secret.remedy()}"
    )


async def negotiate(handshake: Handshake, share: Share | None = None) -> Connection:
    """After `authenticate`: agree on limits, choose the transport, and make the connection."""
    config, stream = handshake.config, handshake.stream
    ours = Terms(
        list(config.transports),
        config.queue_bytes,
        config.max_message,
        config.max_queues,
        LONG_DOUBLE_DIGITS,
        handshake.service,
        *(() if share is None else (share.nbytes,)),
    )
    theirs = await handshake.swap(ours)
    handshake.peer_transports = frozenset(theirs.transports)
    limits = Limits(*(min(getattr(ours, f), getattr(theirs, f)) for f in Limits._fields))
    declined: dict[str, str] = {}
    stream.notice_silence(config.peer_timeout, idle=True)
    transport, link = await _first_link(handshake, ours, theirs, declined)
    id = handshake.keys.connection_id
    peer = address_text(stream.peer_address) if stream.peer_address[0] else "the peer"
    if transport == "tcp" and config.transports[0] != "tcp" and id not in _warned_of:
        _warned_of.append(id)
        for name in config.transports[: config.transports.index("tcp")]:
            declined.setdefault(name, "the peer prefers tcp")
        log("warning", "falling back to TCP", peer=peer, reasons=_listed(declined))
    log("debug", "connected", id=id, peer=peer, transport=transport)
    session = Session(handshake.driver, link, config, limits, id, peer)
    session.same_long_double = ours.long_double == theirs.long_double
    session.allowance.balance.left = theirs.share
    if share is not None:
        share.open(session)
    addresses = stream.local_address, stream.peer_address
    return Connection(session, transport, declined, *addresses, theirs.service)


async def _first_link(
    handshake: Handshake, ours: Terms, theirs: Terms, declined: dict[str, str]
) -> tuple[str, Link]:
    """Try the transports that both sides allow, in the initiator's order, until one works.

    The reason for each that was passed over is put in `declined`.
    """
    for name in ours.transports:
        if name not in theirs.transports:
            declined[name] = f"the peer allows only {printable(', '.join(theirs.transports))}"
    for name in dict.fromkeys((ours if handshake.initiator else theirs).transports):
        if name in ours.transports and name in theirs.transports:
            try:
                link = await _open_link(handshake, name)
            except Declined as reason:
                declined[name] = str(reason)
                if not isinstance(reason, PeerDeclined):
                    await handshake.decline(str(reason))
            else:
                # Transports that rank below the chosen one do not count as declined.
                for later in ours.transports[ours.transports.index(name) :]:
                    if later not in theirs.transports:
                        del declined[later]
                return name, link
    raise ConnectError(f"no transport works ({_listed(declined)})")


async def _open_link(handshake: Handshake, name: str) -> Link:
    if name == "verbs" and handshake.stream.is_tls and not handshake.config._names_transports:
        raise Declined(
            "the stream has TLS, and verbs would carry the data unencrypted; "
            "to allow that, name verbs in `transports` on both sides"
        )
    module = importlib.import_module(f".._transports.{_TRANSPORTS[name]}", __package__)
    link: Link = await module.open_link(handshake)
    return link


def _listed(declined: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in declined.items())
