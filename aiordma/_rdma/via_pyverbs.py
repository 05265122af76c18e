"""The binding interface over pyverbs, rdma-core's own binding."""

import ctypes
import errno
import ipaddress
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from socket import htonl, ntohl
from typing import Any

from . import binding
from .binding import Completion, Handle, Limits, PortLimits, Route, Work

# Importing pyverbs calls logging.basicConfig, which does nothing while there is a handler.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from pyverbs import addr, base, cq, device, mr, pd, qp, wr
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


class DmaBufRegion:
    """Calls libibverbs directly, since pyverbs' DmaBufMR cannot be given an address."""

    def __init__(self, domain: Any, fd: int, address: int, length: int, access: int) -> None:
        self._library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
        register = self._library.ibv_reg_dmabuf_mr
        register.restype = ctypes.c_void_p
        register.argtypes = [ctypes.c_void_p, *[ctypes.c_uint64] * 3, ctypes.c_int, ctypes.c_int]
        self._raw = register(_c_struct(domain), 0, length, address, fd, access)
        if not self._raw:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        # In ibv_mr they follow two pointers, an address, a length and a 32-bit handle.
        self.lkey, self.rkey = (ctypes.c_uint32 * 2).from_address(self._raw + 36)

    def close(self) -> None:
        self._library.ibv_dereg_mr(ctypes.c_void_p(self._raw))


class CQ:
    def __init__(self, context: Any, depth: int) -> None:
        with _os_errors(), ExitStack() as undo:
            self._channel = _hold(cq.CompChannel(context))
            undo.callback(_close, self._channel)
            self.fd = _channel_fd(self._channel, context)
            self.raw = _hold(cq.CQ(context, depth, None, self._channel, 0))
            undo.pop_all()

    def arm(self) -> None:
        try:
            self.raw.req_notify()
        except PyverbsError as error:
            raise _os_error(error) from None

    def clear(self) -> None:
        try:
            self._channel.get_cq_event(self.raw)
        except PyverbsError as error:
            if error.error_code != errno.EAGAIN:
                raise _os_error(error) from None
        else:
            self.raw.ack_events(1)

    def poll(self, limit: int) -> list[Completion]:
        try:
            count, polled = self.raw.poll(limit)
        except PyverbsError as error:
            raise _os_error(error) from None
        return [(c.wr_id, c.status, ntohl(c.imm_data)) for c in polled] if count else []

    def close(self) -> None:
        _close(self.raw)
        _close(self._channel)


class QP:
    """Posts from one reusable request, because pyverbs' requests are slow to make.

    The request points at the memory of our SGE, and only the SGE may free it. Before pyverbs 65,
    `close` frees whatever the pointer holds, each time, and nothing else does. From 65, `close`
    also clears the pointer, and the destructor calls it.
    """

    def __init__(self, domain: Any, queue: CQ, sends: int, recvs: int, inline: int) -> None:
        capacity = qp.QPCap(sends, recvs, 1, 1, inline)
        settings = qp.QPInitAttr(
            binding.RELIABLE_CONNECTED, scq=queue.raw, rcq=queue.raw, cap=capacity, sq_sig_all=0
        )
        with _os_errors():
            self._raw = _hold(qp.QP(domain, settings))
        self.number: int = self._raw.qp_num
        self.max_inline = inline
        self._sge = wr.SGE(0, 0, 0)
        self._send = _hold(wr.SendWR(num_sge=1, sg=[self._sge]))
        self._send.close()  # frees the request's copy of the SGE; from here on it aliases ours
        self._send.sg_list = self._sge
        self._recv = wr.RecvWR(num_sge=1, sg=[self._sge])
        self._recv.num_sge = 0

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

    def post(self, chain: Sequence[Work]) -> None:
        request, sge = self._send, self._sge
        try:
            for id, opcode, flags, address, length, lkey, remote, rkey, immediate in chain:
                sge.addr, sge.length, sge.lkey = address, length, lkey
                request.num_sge = 1 if length else 0
                request.wr_id, request.opcode, request.send_flags = id, opcode, flags
                request.imm_data = htonl(immediate)
                request.set_wr_rdma(rkey, remote)
                self._raw.post_send(request)
        except PyverbsError as error:
            raise _os_error(error) from None

    def post_recvs(self, id: int, count: int) -> None:
        self._recv.wr_id = id
        try:
            for _ in range(count):
                self._raw.post_recv(self._recv)
        except PyverbsError as error:
            raise _os_error(error) from None

    def failed(self) -> bool:
        with _os_errors():
            return bool(self._raw.query(binding.STATE_MASK)[0].qp_state == binding.ERROR)

    def fail(self) -> None:
        with _os_errors():
            self._raw.modify(qp.QPAttr(qp_state=binding.ERROR), binding.STATE_MASK)

    def close(self) -> None:
        self._sge.close()
        self._send.sg_list = self._sge  # from 65, copies the cleared pointer
        _release(self._send)
        self._recv.close()
        _close(self._raw)


class Context:
    def __init__(self, name: str) -> None:
        with _os_errors(), ExitStack() as undo:
            self._raw = _hold(device.Context(name=name))
            undo.callback(_close, self._raw)
            self.event_fd = _event_fd(self._raw)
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

    def register_dmabuf(self, fd: int, address: int, length: int, access: int) -> DmaBufRegion:
        return DmaBufRegion(self._domain, fd, address, length, access)

    def create_cq(self, depth: int) -> CQ:
        return CQ(self._raw, depth)

    def create_qp(self, cq: binding.CQ, sends: int, recvs: int, inline: int) -> QP:
        assert isinstance(cq, CQ)
        return QP(self._domain, cq, sends, recvs, inline)

    def close(self) -> None:
        _close(self._domain)
        _close(self._raw)


def open_device(name: str) -> Context:
    return Context(name)
