"""The binding interface over the ``ibverbs`` package."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ibverbs

from . import binding
from .binding import Completion, Handle, Limits, PortLimits, Route, Work

NAME = "ibverbs"

_FEW = 16


class CQ:
    def __init__(self, context: Any, depth: int) -> None:
        with ExitStack() as undo:
            self._channel = context.create_comp_channel()
            undo.callback(self._channel.close)
            self.raw = context.create_cq(depth, self._channel)
            undo.pop_all()
        self.fd: int = self._channel.fd
        os.set_blocking(self.fd, False)

    def arm(self) -> None:
        self.raw.req_notify()

    def clear(self) -> None:
        try:
            self._channel.get_cq_event()
        except OSError as error:
            if error.errno != errno.EAGAIN:
                raise
        else:
            self.raw.ack_events(1)

    def poll(self, limit: int) -> list[Completion]:
        # The binding allocates room for all that is asked for, and usually one is there at most.
        polled = self.raw.poll(min(limit, _FEW))
        if len(polled) == 1:
            (only,) = polled
            return [(only.wr_id, only.status, only.imm_data)]
        if len(polled) == _FEW < limit:
            polled += self.raw.poll(limit - _FEW)
        return [(c.wr_id, c.status, c.imm_data) for c in polled] if polled else []

    def close(self) -> None:
        self.raw.close()
        self._channel.close()


class QP:
    def __init__(self, domain: Any, cq: CQ, sends: int, recvs: int, inline: int) -> None:
        self._raw = domain.create_qp(
            ibverbs.QPInitAttr(
                send_cq=cq.raw,
                recv_cq=cq.raw,
                max_send_wr=sends,
                max_recv_wr=recvs,
                max_send_sge=1,
                max_recv_sge=1,
                max_inline_data=inline,
                sq_sig_all=False,
            )
        )
        self.number: int = self._raw.qp_num
        self.max_inline = inline

    def connect(self, route: Route, psn: int, peer: Handle) -> None:
        address = ibverbs.AHAttr(
            dgid=route.peer_gid, **route.address_fields(), **route.global_fields()
        )
        for mask, fields in binding.transitions(route, psn, peer):
            self._raw.modify(mask, address if mask & binding.ADDRESS_MASK else None, **fields)

    def post(self, chain: Sequence[Work]) -> None:
        requests = []
        for id, opcode, flags, address, length, lkey, remote, rkey, immediate in chain:
            # A zero length in an SGE means 2 GiB to some cards, so an empty write has none.
            source = [ibverbs.SGE(address, length, lkey)] if length else []
            requests.append(ibverbs.SendWR(id, source, opcode, flags, remote, rkey, immediate))
        self._raw.post_send(requests)

    def post_recvs(self, id: int, count: int) -> None:
        self._raw.post_recv([ibverbs.RecvWR(id, [])] * count)

    def failed(self) -> bool:
        return bool(self._raw.query()[0]["qp_state"] == binding.ERROR)

    def fail(self) -> None:
        self._raw.modify(binding.STATE_MASK, qp_state=binding.ERROR)

    def close(self) -> None:
        self._raw.close()


class Context:
    def __init__(self, name: str) -> None:
        found = [device for device in ibverbs.get_device_list() if device.name == name]
        if not found:
            raise OSError(errno.ENODEV, "libibverbs does not list it")
        with ExitStack() as undo:
            self._raw = found[0].open()
            undo.callback(self._raw.close)
            device = self._raw.query_device()
            self._domain = self._raw.alloc_pd()
            undo.pop_all()
        self.limits = Limits(
            device.max_mr_size, device.max_cqe, device.max_qp_wr, device.max_qp_rd_atom
        )
        self.event_fd: int = self._raw.async_fd
        os.set_blocking(self.event_fd, False)

    def query(self, port: int) -> PortLimits:
        attributes = self._raw.query_port(port)
        return PortLimits(128 << attributes.active_mtu, attributes.max_msg_sz)

    def take_events(self) -> list[int]:
        events: list[int] = []
        while True:
            try:
                event = self._raw.get_async_event()
            except OSError:
                return events
            events.append(int(event.event_type))
            self._raw.ack_async_event(event)

    def register(self, address: int, length: int, access: int) -> binding.Region:
        region: binding.Region = self._domain.reg_mr(address, length, access)
        return region

    def register_dmabuf(self, fd: int, address: int, length: int, access: int) -> binding.Region:
        region: binding.Region = self._domain.reg_dmabuf_mr(0, length, address, fd, access)
        return region

    def create_cq(self, depth: int) -> CQ:
        return CQ(self._raw, depth)

    def create_qp(self, cq: binding.CQ, sends: int, recvs: int, inline: int) -> QP:
        assert isinstance(cq, CQ)
        return QP(self._domain, cq, sends, recvs, inline)

    def close(self) -> None:
        self._domain.close()
        self._raw.close()


def open_device(name: str) -> Context:
    return Context(name)
