"""A tensor transport for Ray: call `register`, then use ``tensor_transport="aiordma"``.

The process that made an object lends its tensors until Ray frees it. Each receiver reads them
itself, so the actor that made them may be busy meanwhile.
"""

import concurrent.futures
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import register_tensor_transport
from ray.experimental.rdt import tensor_transport_manager as rdt

import aiordma
from aiordma import sync

from ._lending import Address, Borrower, Lender, new_ticket

__all__ = ["register"]

_NAME = "AIORDMA"
_PATIENCE = 10.0  # seconds; `lend` is submitted before its ticket leaves the process


def register() -> None:
    """Make the transport known to Ray. Call it in the driver, before the actors' classes.

    Each process takes its settings from ``AIORDMA_*``, and listens on its node's address.
    """
    with suppress(ValueError):  # it is known already
        register_tensor_transport(_NAME, ["cpu", "cuda"], _Transport, torch.Tensor)


@dataclass
class _Metadata(rdt.TensorTransportMetadata):
    address: Address | None = None  # None if the tensors hold no bytes
    ticket: str = ""


@dataclass
class _Fetch(rdt.FetchRequest):
    reading: concurrent.futures.Future[None]

    def __del__(self) -> None:
        """Ray drops what it no longer waits for, and the buffers are then the caller's again."""
        self.reading.cancel()


class _Transport(rdt.TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lender, self._borrower = Lender(_PATIENCE), Borrower()
        self._lock = threading.Lock()
        self._address: Address | None = None
        self._tickets: dict[str, list[str]] = {}  # an object has several if its task was retried
        self._reads: dict[concurrent.futures.Future[None], str] = {}

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: Any = None) -> Any:
        return rdt.CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Metadata:
        if len(kinds := {tensor.device.type for tensor in rdt_object}) > 1:
            raise ValueError(f"Ray needs an object's tensors on one kind of device, not {kinds}")
        described = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        metadata = _Metadata(described, next(iter(kinds), None))
        if parts := [_plain(tensor) for tensor in rdt_object if tensor.numel()]:
            memory = aiordma.register(parts)
            for device in {part.device for part in parts if part.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
            metadata.ticket = new_ticket()
            with self._lock:
                if self._address is None:
                    host = ray.util.get_node_ip_address()
                    self._address = sync.submit(self._lender.listen, host).result()
                metadata.address = self._address
                self._tickets.setdefault(obj_id, []).append(metadata.ticket)
                sync.submit(self._lender.lend, metadata.ticket, memory)
        return metadata

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: Any) -> None:
        with self._lock:
            for ticket in self._tickets.pop(obj_id, ()):
                sync.submit(self._lender.end, ticket)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        metadata = tensor_transport_metadata
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=metadata.tensor_device)
            for shape, dtype in metadata.tensor_meta
        ]
        into = [tensor.detach() for tensor in tensors if tensor.numel()]
        reading = sync.submit(self._read, metadata, into)
        self._reads[reading] = obj_id
        reading.add_done_callback(self._reads.pop)
        return _Fetch(obj_id, tensors, reading)

    async def _read(self, metadata: _Metadata, into: list[Any]) -> None:
        if metadata.address is not None:
            conn, remote, _ = await self._borrower.borrow(metadata.address, metadata.ticket)
            await conn.read(remote, into)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        try:
            fetch_request.reading.result(None if timeout < 0 else timeout)
        except (aiordma.Error, concurrent.futures.CancelledError) as error:
            cause = str(error) or "Ray aborted it"
            raise RayDirectTransportError(f"an aiordma transfer failed: {cause}") from None
        finally:
            fetch_request.reading.cancel()
        tensors: list[Any] = fetch_request.tensors
        return tensors

    def recv_multiple_tensors(self, *arguments: Any, **options: Any) -> list[Any]:
        return self.wait_fetch_complete(self.fetch_multiple_tensors(*arguments, **options))

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise NotImplementedError("the receiver reads, so Ray has nothing to send")

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        for reading, read_id in self._reads.copy().items():
            if read_id == obj_id:
                reading.cancel()


def _plain(tensor: Any) -> Any:
    """The values, laid end to end. Most tensors are that already, and are not copied."""
    if tensor.layout != torch.strided:
        raise ValueError(f"aiordma moves dense tensors, not one with the layout {tensor.layout}")
    return tensor.detach().resolve_conj().resolve_neg().contiguous()
