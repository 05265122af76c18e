"""A tensor transport for Ray: call `register`, then use ``tensor_transport="aiordma"``.

Tensors must be dense, and all of an object's tensors must be on one kind of device. For a whole
program, see docs/how-to/ray.md. For the rules, see docs/explanation/frameworks.md#ray.
"""

import asyncio
import concurrent.futures
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import ray
import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import register_tensor_transport
from ray.experimental.rdt import tensor_transport_manager as rdt

import aiordma
from aiordma import sync

from ._connection import addons
from ._lending import Address, Borrower, Lender, Spares, new_ticket
from ._loop import despite_cancellation, nothing

__all__ = ["register"]

_NAME = "AIORDMA"
_PATIENCE = 60.0  # seconds without a byte. An actor that holds the GIL is silent too
_SPARE_FROM = 1 << 20  # bytes; smaller objects are not worth a buffer's file descriptor
_ALIGNMENT = 64

# Ray makes its manager of tensors at first use, with no lock. An actor's first transfer needs it in
# two threads, which could each make one, and the tensors would then never be found. An actor
# imports this module before any transfer, so have it made now.
if ray.is_initialized():  # or asking for the context would start a cluster
    getattr(ray.get_runtime_context().worker, "rdt_manager", None)  # which has no public name


def register() -> None:
    """Make the transport known to Ray. Call it in the driver, before the actors' classes.

    Ray tells an actor of the transport at the actor's first call that uses it. An actor that calls
    `ray.put` or `ray.get` with the transport before then must call this itself.
    """
    with suppress(ValueError):  # it is known already
        register_tensor_transport(_NAME, ["cpu", "cuda"], _Transport, torch.Tensor)


@dataclass
class _Metadata(rdt.TensorTransportMetadata):
    address: Address | None = None  # None if the tensors hold no bytes
    ticket: str = field(default="", repr=False)
    key: str = field(default="", repr=False)  # the secret of the lender at `address`


@dataclass
class _Fetch(rdt.FetchRequest):
    reading: concurrent.futures.Future[None]

    def __del__(self) -> None:
        """Ray drops what it no longer waits for, and the buffers are then the caller's again."""
        self.reading.cancel()


class _Transport(rdt.TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._key = secrets.token_hex(32)
        self._lender = Lender(_PATIENCE, _config_with(self._key))
        self._borrower, self._spares = Borrower(_PATIENCE), Spares()
        self._lock = threading.Lock()
        self._address: Address | None = None
        self._lent: dict[str, _Metadata] = {}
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
        if obj_id in self._lent:  # a retry, for which Ray brings the first attempt's tensors again
            return self._lent[obj_id]
        if len(kinds := {tensor.device.type for tensor in rdt_object}) > 1:
            raise ValueError(f"Ray needs an object's tensors on one kind of device, not {kinds}")
        tensors = [_checked(tensor) for tensor in rdt_object if tensor.numel()]
        described = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        metadata = _Metadata(described, next(iter(kinds), None))
        if tensors:
            metadata.address, metadata.ticket, metadata.key = (
                self._listen(),
                new_ticket(),
                self._key,
            )
            copies, spare = self._copy(tensors)
            sync.submit(self._lend, metadata.ticket, aiordma.register(copies), spare)
            self._lent[obj_id] = metadata
        return metadata

    def _listen(self) -> Address:
        with self._lock:
            if self._address is None:
                host = ray.util.get_node_ip_address()
                self._address = sync.submit(self._lender.listen, host).result()
            return self._address

    def _copy(self, tensors: list[Any]) -> tuple[list[Any], aiordma.Buffer | None]:
        """Contiguous copies, and the spare buffer that they lie in, if any.

        The actor may change its tensors before a receiver comes, and nothing would show that for
        certain: writes through `.data`, numpy or a fused optimizer leave torch's version as it was.
        """
        *starts, end = accumulate((t.nbytes + -t.nbytes % _ALIGNMENT for t in tensors), initial=0)
        spare = self._spares.take(end) if tensors[0].is_cpu and end >= _SPARE_FROM else None
        if spare is None:
            copies = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
        else:
            whole = torch.frombuffer(spare, dtype=torch.uint8)
            copies = [
                whole[start : start + t.nbytes].view(t.dtype).view(t.shape)
                for start, t in zip(starts, tensors, strict=True)
            ]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor)
        for device in {copy.device for copy in copies if copy.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return copies, spare

    async def _lend(
        self, ticket: str, copies: aiordma.Buffer, spare: aiordma.Buffer | None
    ) -> None:
        await self._lender.lend(ticket, copies)
        if spare is not None:
            self._spares.give_back(spare)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: Any) -> None:
        if (metadata := self._lent.pop(obj_id, None)) is not None:
            sync.submit(self._lender.end, metadata.ticket)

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
        reading = sync.submit(self._fill if target_buffers else self._read, metadata, into)
        self._reads[reading] = obj_id
        reading.add_done_callback(self._reads.pop)
        return _Fetch(obj_id, tensors, reading)

    async def _read(
        self, metadata: _Metadata, into: list[Any], on_begin: Callable[[], object] = nothing
    ) -> None:
        if metadata.address is None:
            return
        config = _config_with(metadata.key)
        async with self._borrower.borrow(metadata.address, metadata.ticket, config) as loan:
            on_begin()
            await loan.conn.read(loan.remote, into)

    async def _fill(self, metadata: _Metadata, targets: list[Any]) -> None:
        """`_read`, but once begun it cannot be cancelled, which would leave `targets` half new."""
        begun = asyncio.Event()
        reading = asyncio.create_task(self._read(metadata, targets, begun.set))
        with suppress(asyncio.CancelledError):
            await asyncio.wait([reading])
        if not begun.is_set():
            reading.cancel()
        with suppress(asyncio.CancelledError):
            await despite_cancellation(partial(asyncio.wait, [reading]))
        reading.result()

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        reading = fetch_request.reading
        try:
            with suppress(concurrent.futures.CancelledError, TimeoutError):
                reading.exception(None if timeout < 0 else timeout)
            if not reading.done() and reading.cancel():
                raise TimeoutError
            reading.result()
        except aiordma.AuthError:  # whose advice about secrets would mislead
            cause = "the process that made the object has ended, and another has its port"
            raise RayDirectTransportError(f"an aiordma transfer failed: {cause}") from None
        except (aiordma.Error, concurrent.futures.CancelledError) as error:
            cause = str(error) or "Ray aborted it"
            raise RayDirectTransportError(f"an aiordma transfer failed: {cause}") from None
        finally:
            reading.cancel()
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


@lru_cache(1024)
def _config_with(key: str) -> aiordma.Config:
    return aiordma.Config(secret=key, insecure=False)


def _checked(tensor: Any) -> Any:
    """torch would crash in copying from a storage that has been freed."""
    if tensor.layout != torch.strided:
        raise ValueError(f"aiordma moves dense tensors, not one with the layout {tensor.layout}")
    addons.is_flat(tensor, write=False)
    return tensor.detach()
