"""A simulated RDMA device: a binding that enforces what a card does and Soft-RoCE lets pass.

- Unsignalled sends keep their slots until a later signalled one is polled.
- A posted buffer is read later, by the card's own thread, unless the send is inline.
- Work above the port's largest message, regions above the largest region, lengths past 32 bits,
  and memory outside a live region all fail.
- A completion queue that overflows is dead, and a write with no receive posted is fatal.
- What announces payload may not overtake it, so frames need memory with strict ordering.
- Reads wait for `max_rd_atomic`, keys are reused at once, and the two MTUs must agree.
- A card that has `Traits` hears only its own network, and only packets that bear its address.

The compiled engine drives it as it does a card, through `card_abi.py`. Queue pairs talk over Unix
sockets, so it works between processes and while a loop is blocked.
Breaking a rule that no correct caller could break is recorded in `violations`.
"""

import ctypes
import errno
import ipaddress
import itertools
import json
import os
import pickle
import random
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from aiordma._rdma import binding, device, sysfs
from aiordma._rdma.binding import INLINE, READ, SIGNALED, WRITE_WITH_IMM

from .card_abi import handle_for

NAME = "strict"
MAX_REGION = 96 << 20
MAX_TRANSFER = 96 << 10
PATIENCE = 3.0  # seconds until "retries exceeded"
PATIENCE_IF_UNPLUGGED = PATIENCE  # a test may shorten this, and no slow but healthy card will fail

violations = []
unplugged = set()  # devices whose packets are lost
mtus = {}
held = threading.Event()  # while set, lanes' packets stay in the sender's card
memlock_limit = None  # in bytes
contexts = set()  # the open ones


class Traits(NamedTuple):
    """What sysfs does not show of a card. `fabric.py` leaves it in the card's folder."""

    network: str = ""  # with none, it hears every card and ignores addresses
    routes: str = ""  # the IP addresses that resolve, if not all
    open_error: int = 0
    has_rc: bool = True
    max_rd_atomic: int = 4
    max_transfer: int = MAX_TRANSFER


def pinned():
    with device._lock:
        return sum(region.length for each in contexts for region in each.regions.values())


def require(condition, rule, code=errno.EINVAL):
    if not condition:
        violations.append(rule)
        raise OSError(code, rule)


def _address(number):
    return f"\0aiordma-strict-{os.environ['AIORDMA_TEST_FABRIC']}-{number}"


def _pinned_bytes(address, length, msync=ctypes.PyDLL(None).msync):  # noqa: B008
    """A card still has the pages of memory that the program has unmapped since it was pinned."""
    lead = address % os.sysconf("SC_PAGESIZE")
    is_gone = msync(ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + length), 1)
    return bytes(length) if is_gone else ctypes.string_at(address, length)


class Region:
    def __init__(self, context, address, length, access):
        self.context, self.address, self.length, self.access = context, address, length, access
        self.lkey = self.rkey = next(k for k in itertools.count(1) if k not in context.regions)
        context.regions[self.lkey] = self

    def close(self):
        with self.context.lock:
            del self.context.regions[self.lkey]


class CQ:
    def __init__(self, context, depth, vector):
        self.context, self.depth, self.vector = context, depth, vector
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        self.entries = deque()
        self.armed = self.dead = False
        self.handle = handle_for(self)
        context.cqs.add(self)

    def push(self, completion, qp=None, position=0):
        if len(self.entries) >= self.depth:
            violations.append("a completion queue overflowed")
            self.dead = True
        self.entries.append((completion, qp, position))
        if self.armed:
            self.armed = False
            os.eventfd_write(self.fd, 1)

    def arm(self):
        with self.context.lock:
            self.armed = True

    def clear(self):
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def resize(self, depth):
        require(len(self.entries) <= depth <= self.context.limits.max_cq_depth, "a bad CQ depth")
        self.depth = depth

    def poll(self, limit):
        with self.context.lock:
            require(not self.dead, "a dead completion queue was polled")
            polled = [self.entries.popleft() for _ in range(min(limit, len(self.entries)))]
            for _, qp, position in polled:
                if qp is not None:
                    qp.retired = position
            return [completion for completion, _, _ in polled]

    def close(self):
        with self.context.lock:
            require(all(qp.cq is not self for qp in self.context.qps), "a CQ in use was destroyed")
            self.context.cqs.remove(self)
            os.close(self.fd)


class QP:
    def __init__(self, context, cq, sends, recvs, inline):
        self.context, self.cq, self.sends, self.recvs = context, cq, sends, recvs
        self.max_inline = inline
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.number = random.SystemRandom().getrandbits(24)
        self.socket.bind(_address(self.number))
        self.route = self.addresses = None
        self.broken = False
        self.posted = self.retired = 0
        self.unsent, self.unanswered, self.receives = deque(), deque(), deque()
        self.answers = deque()
        self.progress = 0
        self.handle = handle_for(self)
        context.qps.add(self)

    def connect(self, route, psn, peer):
        require(route.config.retry_count < 7, "a retry count of 7")
        require(route.max_rd_atomic <= self.context.limits.max_rd_atomic, "too many reads")
        require(route.mtu <= self.context.query(route.port).mtu, "an MTU above the port's")
        addresses = self._resolve(route) if self.context.traits.network else None
        with self.context.lock:
            self.route, self.psn, self.peer, self.addresses = route, psn, peer, addresses
        self.context.ring()

    def _resolve(self, route):
        """Its network, its own address and the peer's."""
        traits, port = self.context.traits, sysfs.ROOT / self.context.name / f"ports/{route.port}"
        if route.gid_index is None:
            return traits.network, int((port / "lid").read_text(), 0), route.peer_lid
        own = ipaddress.IPv6Address((port / f"gids/{route.gid_index}").read_text().strip())
        peer = ipaddress.IPv6Address(route.peer_gid)
        if own.is_unspecified:
            raise OSError(errno.ENODATA, "No data available")
        if traits.routes and (peer.ipv4_mapped or peer) not in ipaddress.ip_network(traits.routes):
            raise OSError(errno.ENETUNREACH, "Network is unreachable")
        return traits.network, own.packed, peer.packed

    def _hears(self, addresses):
        if not (addresses and self.addresses):
            return True
        network, source, destination = addresses
        return (network, destination, source) == self.addresses

    def post(self, chain):
        with self.context.lock:
            require(self.route, "a send was posted before the queue pair was connected")
            for work in chain:
                _, opcode, flags, address, length, *_ = work
                require(self.posted - self.retired < self.sends, "send queue full", errno.ENOMEM)
                require(length <= MAX_TRANSFER, "work above max_msg_sz")
                inline = flags & INLINE
                require(not inline or (length <= self.max_inline and opcode != READ), "bad inline")
                self.posted += 1
                data = ctypes.string_at(address, length) if inline else None
                self.unsent.append((self.posted, work, data))
            if self.broken:
                self._break()
        self.context.ring()

    def post_recvs(self, ids):
        with self.context.lock:
            require(len(self.receives) + len(ids) <= self.recvs, "receive queue full", errno.ENOMEM)
            self.receives += ids

    def failed(self):
        return self.broken

    def fail(self):
        with self.context.lock:
            self._break()

    def close(self):
        with self.context.lock:
            self.context.qps.remove(self)
            self.socket.close()
        self.context.ring()

    # The rest runs in the card's thread, or under its lock.

    def _break(self, status=binding.FLUSHED):
        self.broken = True
        for position, work, _ in [*self.unanswered, *self.unsent]:
            self.cq.push((work[0], status, 0xBAD), self, position)
            status = binding.FLUSHED
        for id in self.receives:
            self.cq.push((id, binding.FLUSHED, 0xBAD))
        for queue in (self.unanswered, self.unsent, self.receives):
            queue.clear()

    def _transmit(self, packet):
        """False if the peer's socket is full."""
        try:
            if self.context.name not in unplugged:
                packet = pickle.dumps((self.psn, self.route.mtu, self.addresses, packet))
                self.socket.sendto(packet, _address(self.peer.number))
        except BlockingIOError:
            return False
        except OSError:
            pass  # nobody is there, which only shows as silence
        return True

    def _local(self, work):
        _, opcode, _, address, length, lkey, *_ = work
        right = binding.LOCAL_WRITE if opcode == READ else 0
        if length and not self.context.allows(lkey, address, length, right):
            violations.append("work used memory outside a live region")
            self._break(4)
        return not self.broken

    def step(self):
        """Returns whether work is pending."""
        while self.route:
            try:
                psn, mtu, addresses, packet = pickle.loads(self.socket.recv(MAX_TRANSFER + 1024))
            except BlockingIOError:
                break
            fits = (psn, mtu) == (self.peer.psn, self.route.mtu) and self._hears(addresses)
            if fits and not self.broken:
                (self._answered if len(packet) == 2 else self._asked)(*packet)
        while self.answers and self._transmit(self.answers[0]):
            self.answers.popleft()
        while self.unsent and self._send_next():
            if not self.unanswered:
                self.progress = time.monotonic()
            self.unanswered.append(self.unsent.popleft())
        patience = PATIENCE_IF_UNPLUGGED if self.context.name in unplugged else PATIENCE
        if self.unanswered and time.monotonic() - self.progress > patience:
            self._break(binding.RETRIES_EXCEEDED)
        return bool(self.unsent or self.unanswered or self.answers)

    def _send_next(self):
        _, work, data = self.unsent[0]
        _, opcode, _, address, length, _, remote, rkey, immediate = work
        reads = sum(earlier[1] == READ for _, earlier, _ in self.unanswered)
        if opcode == READ and reads >= self.route.max_rd_atomic:
            return False
        if (held.is_set() and opcode != WRITE_WITH_IMM) or (data is None and not self._local(work)):
            return False
        if data is None and opcode != READ:
            data = ctypes.string_at(address, length)
        return self._transmit((opcode, remote, rkey, length, immediate, data))

    def _asked(self, opcode, address, rkey, length, immediate, data):
        right = binding.REMOTE_READ if opcode == READ else binding.REMOTE_WRITE
        if length and not self.context.allows(rkey, address, length, right):
            self.answers.append((binding.REMOTE_ACCESS_ERROR, None))
            return self._break()
        if opcode == READ:
            return self.answers.append((0, _pinned_bytes(address, length)))
        ctypes.memmove(address, data, length)
        if opcode == WRITE_WITH_IMM:
            if length and self.context.allows(rkey, address, length, binding.RELAXED_ORDERING):
                violations.append("frames arrived in memory with relaxed ordering")
            if not self.receives:
                violations.append("a write with an immediate found no receive")
                return self._break()
            self.cq.push((self.receives.popleft(), 0, immediate))
        self.answers.append((0, None))

    def _answered(self, status, data):
        position, work, _ = self.unanswered[0]
        if status:
            return self._break(status)
        if data is not None:
            if not self._local(work):
                return
            ctypes.memmove(work[3], data, len(data))
        self.unanswered.popleft()
        self.progress = time.monotonic()
        if work[2] & SIGNALED:
            self.cq.push((work[0], 0, 0), self, position)


class Context:
    limits = binding.Limits(MAX_REGION, max_cq_depth=4096, max_queue_depth=2048, max_rd_atomic=4)
    vectors = 4

    def __init__(self, name):
        self.name, self.traits = name, Traits()
        with suppress(FileNotFoundError):
            self.traits = Traits(**json.loads((sysfs.ROOT / name / "traits").read_text()))
            self.limits = self.limits._replace(max_rd_atomic=self.traits.max_rd_atomic)
        if self.traits.open_error:
            raise OSError(self.traits.open_error, os.strerror(self.traits.open_error))
        # The garbage collector can unpin a buffer in the card's thread, which takes the library's
        # lock. A second lock would sometimes be taken before that one, and sometimes after.
        self.lock = device._lock
        self._stopped = threading.Condition(self.lock)
        self.regions, self.cqs, self.qps = {}, set(), set()
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wakeup_fd = self.command_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._open = True
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        with self.lock:
            contexts.add(self)

    def ring(self):
        os.eventfd_write(self._wakeup_fd, 1)

    def _run(self):
        while self._open:
            poller = select.poll()
            poller.register(self._wakeup_fd, select.POLLIN)
            with self.lock:
                pending = [qp.step() for qp in list(self.qps)]
                for qp in list(self.qps):
                    if qp.route:
                        poller.register(qp.socket, select.POLLIN)
            poller.poll(1 if any(pending) else None)
            with suppress(BlockingIOError):
                os.eventfd_read(self._wakeup_fd)
        with self._stopped:
            os.close(self._wakeup_fd)
            self._stopped.notify()

    def allows(self, key, address, length, right):
        region = self.regions.get(key)
        inside = region and region.address <= address <= region.address + region.length - length
        return inside and region.access & right == right

    def query(self, port):
        return binding.PortLimits(mtus.get(self.name, 4096), self.traits.max_transfer)

    def take_events(self):
        return []

    def register(self, address, length, access):
        require(0 < length <= MAX_REGION, "a region that is empty or above max_mr_size")
        require(access & 1 or not access & 2, "remote write without local write")
        with self.lock:
            if memlock_limit is not None and pinned() + length > memlock_limit:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            return Region(self, address, length, access)

    def register_dmabuf(self, fd, address, length, access):
        require(os.fstat(fd).st_size == length and not address % 4096, "a range outside a dma-buf")
        return self.register(address, length, access)

    def create_cq(self, depth, vector=0):
        require(depth <= self.limits.max_cq_depth, "too deep a completion queue")
        require(0 <= vector < self.vectors, "an interrupt vector that the card lacks")
        return CQ(self, depth, vector)

    def create_qp(self, cq, sends, recvs, inline):
        require(max(sends, recvs) <= self.limits.max_queue_depth, "too deep a queue pair")
        if not self.traits.has_rc:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        with self.lock:
            return QP(self, cq, sends, recvs, inline)

    def close(self):
        require(not (self.regions or self.cqs or self.qps), "a device in use was closed")
        with self._stopped:
            self._open = False
            contexts.discard(self)
            self.ring()
            os.close(self.event_fd)
            if threading.current_thread() is not self._thread:
                self._stopped.wait(5)
                self._thread.join(1)


open_device = Context
