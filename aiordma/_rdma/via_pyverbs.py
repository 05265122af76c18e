"""The interface of `binding.py` over pyverbs, rdma-core's own binding. It holds the GIL."""

import ctypes
import errno
import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import binding, via_ibverbs
from .binding import Handle, Limits, PortLimits, Route

# Importing pyverbs calls logging.basicConfig, which does nothing while there is a handler.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from pyverbs import addr, base, cq, device, mr, pd, qp
    from pyverbs.pyverbs_error import PyverbsError
finally:
    logging.root.removeHandler(_placeholder)

NAME = "pyverbs"


def _os_error(error: Any) -> OSError:
    code = abs(getattr(error, "error_code", 0) or 0) or errno.EIO
    return OSError(code, str(error))


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except PyverbsError as error:
        raise _os_error(error) from None


def _hold(resource: Any) -> Any:
    """Keep the garbage collector off `resource` until `_release`.

    A region cleared as part of a cycle forgets that its memory is ours, and frees it. This also
    keeps a forked child, and the interpreter's exit, from running destructors in any order.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def _release(resource: Any) -> None:
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(resource))


def _close(resource: Any) -> None:
    with _os_errors():
        resource.close()
    _release(resource)


def _c_struct(resource: Any) -> int:
    """The address of the libibverbs struct behind a pyverbs object, which is its first field."""
    return ctypes.c_size_t.from_address(id(resource) + base.PyverbsCM.__basicsize__).value


def _checked(fd: int, layout_is_as_expected: bool) -> int:
    if not layout_is_as_expected or "infinibandevent" not in os.readlink(f"/proc/self/fd/{fd}"):
        raise OSError("this pyverbs hides its fds; set AIORDMA_VERBS_BINDING=ibverbs")
    os.set_blocking(fd, False)
    return fd


def _event_fd(context: Any) -> int:
    """No version of pyverbs exposes ibv_context.async_fd. It follows cmd_fd, which one can see."""
    command, events = (ctypes.c_int * 2).from_address(_c_struct(context) + 264)
    return _checked(events, command == context.cmd_fd)


def _channel_fd(channel: Any, context: Any) -> int:
    """ibv_comp_channel is a context pointer and then an fd. pyverbs shows the fd only from v57."""
    struct = _c_struct(channel)
    fd = ctypes.c_int.from_address(struct + 8).value
    return _checked(fd, ctypes.c_size_t.from_address(struct).value == _c_struct(context))


class Region:
    def __init__(self, domain: Any, address: int, length: int, access: int) -> None:
        with _os_errors():
            self._raw = _hold(mr.MR(domain, length, access, address=address))
        self.lkey: int = self._raw.lkey
        self.rkey: int = self._raw.rkey

    def close(self) -> None:
        _close(self._raw)


class CQ:
    def __init__(self, context: Any, depth: int, vector: int) -> None:
        with _os_errors(), ExitStack() as undo:
            self._channel = _hold(cq.CompChannel(context))
            undo.callback(_close, self._channel)
            self.fd = _channel_fd(self._channel, context)
            self.raw = _hold(cq.CQ(context, depth, None, self._channel, vector))
            undo.pop_all()
        self.handle = _c_struct(self.raw)

    def clear(self) -> None:
        via_ibverbs.clear_event(self.handle)

    def resize(self, depth: int) -> None:
        with _os_errors():
            self.raw.resize(depth)

    def close(self) -> None:
        _close(self.raw)
        _close(self._channel)


class QP:
    def __init__(self, domain: Any, queue: CQ, sends: int, recvs: int, inline: int) -> None:
        capacity = qp.QPCap(sends, recvs, 1, 1, inline)
        settings = qp.QPInitAttr(
            binding.RELIABLE_CONNECTED, scq=queue.raw, rcq=queue.raw, cap=capacity, sq_sig_all=0
        )
        with _os_errors():
            self._raw = _hold(qp.QP(domain, settings))
        self.number: int = self._raw.qp_num
        self.max_inline = inline
        self.handle = _c_struct(self._raw)

    def connect(self, route: Route, psn: int, peer: Handle) -> None:
        gid = ipaddress.IPv6Address(route.peer_gid).packed.hex(":", 2)
        with _os_errors():
            header = addr.GlobalRoute(dgid=addr.GID(gid), **route.global_fields())
            for mask, fields in binding.transitions(route, psn, peer):
                attributes = qp.QPAttr()
                for name, value in fields.items():
                    setattr(attributes, name, value)
                if mask & binding.ADDRESS_MASK:
                    attributes.ah_attr = addr.AHAttr(gr=header, **route.address_fields())
                self._raw.modify(attributes, mask)

    def failed(self) -> bool:
        with _os_errors():
            return bool(self._raw.query(binding.STATE_MASK)[0].qp_state == binding.ERROR)

    def fail(self) -> None:
        with _os_errors():
            self._raw.modify(qp.QPAttr(qp_state=binding.ERROR), binding.STATE_MASK)

    def close(self) -> None:
        _close(self._raw)


class Context:
    def __init__(self, name: str) -> None:
        with _os_errors(), ExitStack() as undo:
            self._raw = _hold(device.Context(name=name))
            undo.callback(_close, self._raw)
            self.command_fd: int = self._raw.cmd_fd
            self.event_fd = _event_fd(self._raw)
            self.vectors: int = self._raw.num_comp_vectors
            found = self._raw.query_device()
            self._domain = _hold(pd.PD(self._raw))
            undo.pop_all()
        reads = min(found.max_qp_rd_atom, found.max_qp_init_rd_atom)
        self.limits = Limits(found.max_mr_size, found.max_cqe, found.max_qp_wr, reads)

    def query(self, port: int) -> PortLimits:
        with _os_errors():
            attributes = self._raw.query_port(port)
        return PortLimits(128 << attributes.active_mtu, attributes.max_msg_sz)

    def take_events(self) -> list[int]:
        events: list[int] = []
        while True:
            try:
                event = self._raw.get_async_event()
            except PyverbsError:
                return events
            events.append(int(event.event_type))
            event.ack()

    def register(self, address: int, length: int, access: int) -> Region:
        return Region(self._domain, address, length, access)

    def register_dmabuf(self, fd: int, address: int, length: int, access: int) -> binding.Region:
        """pyverbs' own DmaBufMR cannot be given an address."""
        return via_ibverbs.register_dmabuf(_c_struct(self._domain), fd, address, length, access)

    def create_cq(self, depth: int, vector: int = 0) -> CQ:
        return CQ(self._raw, depth, vector)

    def create_qp(self, cq: binding.CQ, sends: int, recvs: int, inline: int) -> QP:
        assert isinstance(cq, CQ)
        return QP(self._domain, cq, sends, recvs, inline)

    def close(self) -> None:
        _close(self._domain)
        _close(self._raw)


def open_device(name: str) -> Context:
    return Context(name)
