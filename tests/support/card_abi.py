"""Lets a Python object stand behind the C calls by which the engine posts, polls and arms.

The engine finds those in the table of the `ibv_context` that each queue points to. The layouts here
are written apart from the package's, so a mistake in one shows against the other.
"""

import socket
import weakref
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    addressof,
    c_char,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    cast,
)


class Range(Structure):
    _fields_ = (("address", c_uint64), ("length", c_uint32), ("lkey", c_uint32))


class Receive(Structure):
    _fields_ = (("id", c_uint64), ("next", c_size_t), ("ranges", POINTER(Range)), ("count", c_int))


class Send(Structure):
    _fields_ = (
        *Receive._fields_,
        ("opcode", c_int),
        ("flags", c_uint32),
        ("immediate", c_uint32),
        ("remote", c_uint64),
        ("rkey", c_uint32),
    )


class Completion(Structure):
    _fields_ = (
        ("id", c_uint64),
        ("status", c_int),
        ("_", c_char * 12),
        ("immediate", c_uint32),
        ("__", c_char * 20),
    )


_queues = weakref.WeakValueDictionary()


def handle_for(queue):
    """The address of a C struct that stands for `queue`, for as long as that lives."""
    queue.c_struct = (c_size_t * 8)(addressof(_context))
    _queues[addressof(queue.c_struct)] = queue
    return addressof(queue.c_struct)


def _chain(kind, address):
    while address:
        yield (request := kind.from_address(address))
        address = request.next


def _work(send):
    assert send.count in (0, 1)
    local = send.ranges[0] if send.count else Range()
    assert local.length or not send.count  # some cards take a length of 0 for 2 GiB
    immediate = socket.ntohl(send.immediate)
    ranges = local.address, local.length, local.lkey, send.remote, send.rkey
    return send.id, send.opcode, send.flags, *ranges, immediate


@CFUNCTYPE(c_int, c_size_t, c_size_t, c_size_t)
def _post_send(qp, first, _):
    try:
        _queues[qp].post([_work(send) for send in _chain(Send, first)])
    except OSError as error:
        return error.errno
    return 0


@CFUNCTYPE(c_int, c_size_t, c_size_t, c_size_t)
def _post_recv(qp, first, _):
    try:
        _queues[qp].post_recvs([receive.id for receive in _chain(Receive, first)])
    except OSError as error:
        return error.errno
    return 0


@CFUNCTYPE(c_int, c_size_t, c_int, POINTER(Completion))
def _poll(cq, most, out):
    try:
        completions = _queues[cq].poll(most)
    except OSError as error:
        return -error.errno
    for index, (id, status, immediate) in enumerate(completions):
        out[index] = Completion(id=id, status=status, immediate=socket.htonl(immediate))
    return len(completions)


@CFUNCTYPE(c_int, c_size_t, c_int)
def _arm(cq, _):
    _queues[cq].arm()
    return 0


_context = (c_void_p * 35)()
for _slot, _function in {11: _poll, 12: _arm, 25: _post_send, 26: _post_recv}.items():
    _context[1 + _slot] = cast(_function, c_void_p)
