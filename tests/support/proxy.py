"""A TCP proxy on loopback, in a thread, whose sockets can each be made to misbehave."""

import ctypes
import math
import select
import socket
import struct
import threading
import time
from contextlib import ExitStack, suppress

from .helpers import KIB, reserved_port

_BLOCK = 256 * KIB
_TICK_MS = 10  # how soon an order takes effect where no byte moves
_SO_ATTACH_FILTER = 26


class Flow:
    """One direction of a route. It reads no faster than it writes, unless it is held."""

    def __init__(self):
        self.taken = self.passed = 0
        self.opening = b""  # the first bytes taken
        self.limit = math.inf  # of `passed`
        self.rate = math.inf
        self.source_ended = self.ended = False
        self._waiting = bytearray()
        self._due = 0.0  # when the rate allows the next write

    @property
    def held(self):
        return max(0, self.taken - self.limit)

    def wants_to_read(self):
        return not self.source_ended and (not self._waiting or self.passed >= self.limit)

    def wants_to_write(self):
        return bool(self._waiting) and self.passed < self.limit and time.monotonic() >= self._due

    def step(self, source, sink):
        if self.wants_to_read():
            with suppress(BlockingIOError):
                self._read(source)
        try:
            if self.wants_to_write():
                self._write(sink)
            if self.source_ended and not (self._waiting or self.ended) and self.limit == math.inf:
                self.ended = True
                sink.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self._waiting.clear()
            self.source_ended = self.ended = True

    def _read(self, source):
        data = b""
        with suppress(ConnectionError):
            data = source.recv(_BLOCK)
        self.opening += data[: _BLOCK - len(self.opening)]
        self._waiting += data
        self.taken += len(data)
        self.source_ended = not data

    def _write(self, sink):
        most = min(_BLOCK, self.limit - self.passed, 1 + self.rate * _TICK_MS / 1000)
        count = sink.send(self._waiting[: max(0, int(most))])
        del self._waiting[:count]
        self.passed += count
        self._due = max(self._due, time.monotonic() - _TICK_MS / 1000) + count / self.rate


class Route:
    """A socket that was dialled, and the one to the listener. `up` leads to the listener."""

    def __init__(self, dialler, number, port):
        self.number, self.port = number, port
        self.flows = self.up, self.down = Flow(), Flow()
        self.is_open, self.was_reset, self.timed_out = True, False, False
        self._dialler, self._listener = dialler, None
        self._reset_at = math.inf
        self._cut = None  # the flow whose source is to be reset
        self._moved_at = time.monotonic()

    @property
    def passed(self):
        return self.up.passed + self.down.passed

    @property
    def held(self):
        return self.up.held + self.down.held

    def hold(self, after=0):
        """Pass that many more bytes each way. Then keep all that comes, and the end too."""
        for flow in self.flows:
            flow.limit = flow.passed + after

    def slow(self, bytes_per_second):
        self.up.rate = self.down.rate = bytes_per_second

    def release(self):
        self.up.limit = self.down.limit = math.inf

    def reset(self, after=0):
        """Reset both ends, once that many more bytes have passed. What is held is lost."""
        self._reset_at = self.passed + after

    def cut_off_sender(self):
        """Reset only the end that sent what is held. The other end learns nothing."""
        self._cut = max(self.flows, key=lambda flow: flow.held)

    def lose_packets(self, share):
        """Of those that reach the proxy. The kernel drops them without a word."""
        load_random, jump_if_above, verdict = 0x20, 0x25, 0x06
        steps = [
            (load_random, 0, 0, 0xFFFFF038),
            (jump_if_above, 1, 0, int(share * 0xFFFFFFFF)),
            (verdict, 0, 0, 0),
            (verdict, 0, 0, 0xFFFFFFFF),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        for sock in filter(None, (self._dialler, self._listener)):
            sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def _connect(self):
        self._listener = socket.socket()
        if self._reset_at == 0 or self._listener.connect_ex(("127.0.0.1", self.port)):
            return self._close(reset=True)
        for sock in (self._dialler, self._listener):
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _ends(self):
        return (self.up, self._dialler, self._listener), (self.down, self._listener, self._dialler)

    def _events(self):
        for (flow, source, _), back in zip(self._ends(), (self.down, self.up), strict=True):
            events = select.POLLIN * flow.wants_to_read() | select.POLLOUT * back.wants_to_write()
            if events and source.fileno() >= 0:
                yield source, events

    def _step(self, idle_limit):
        passed = self.passed
        for flow, source, sink in self._ends():
            if self._cut is flow:
                self._cut = None
                _reset(source)
            if source.fileno() < 0:
                flow.source_ended = True
            flow.step(source, sink)
        if self.passed > passed:
            self._moved_at = time.monotonic()
        self.timed_out = time.monotonic() - self._moved_at > idle_limit
        if self.passed >= self._reset_at or (self.up.ended and self.down.ended) or self.timed_out:
            self._close(reset=self.passed >= self._reset_at)

    def _close(self, reset=False):
        for sock in filter(None, (self._dialler, self._listener)):
            _reset(sock) if reset else sock.close()
        self.was_reset, self.is_open = reset, False


def _reset(sock):
    if sock.fileno() >= 0:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()


class Proxy:
    """Leads each socket that is dialled to `target`, a port. Use it in a `with` block.

    `greet` is called with each new `Route` before a byte moves, and may change its `port`. A route
    that passes nothing for `idle_limit` seconds is closed. After `most` routes, a dial is refused.
    """

    def __init__(self, target, greet=lambda route: None, idle_limit=math.inf, most=math.inf):
        self.routes = []
        self.quiet_ticks = 0  # in which it had nothing to do
        self.greet, self.idle_limit, self.most = greet, idle_limit, most
        self._target = target
        self._is_running = True

    @property
    def frames(self):
        return self.routes[0]

    @property
    def watch(self):
        return self.routes[1]

    @property
    def lanes(self):
        return self.routes[2:]

    @property
    def open_lanes(self):
        return [lane for lane in self.lanes if lane.is_open]

    def __enter__(self):
        with ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            listening = stack.enter_context(socket.create_server(("127.0.0.1", self.port)))
            thread = threading.Thread(target=self._run, args=[listening], daemon=True)
            thread.start()
            stack.callback(thread.join)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._is_running = False
        self._stack.close()
        for route in self.routes:
            if route.is_open:
                route._close()

    def _run(self, listening):
        while self._is_running:
            routes, poller = [route for route in self.routes if route.is_open], select.poll()
            if len(self.routes) < self.most:
                poller.register(listening, select.POLLIN)
            else:
                listening.close()
            for route in routes:
                for sock, events in route._events():
                    poller.register(sock, events)
            ready = dict(poller.poll(_TICK_MS))
            self.quiet_ticks += not ready
            if listening.fileno() in ready:
                self.greet(route := Route(listening.accept()[0], len(self.routes), self._target))
                route._connect()
                self.routes.append(route)
            for route in routes:
                route._step(self.idle_limit)
