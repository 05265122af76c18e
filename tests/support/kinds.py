"""Kinds of buffer, array and tensor, each with what every call should make of it."""

import array
import ctypes
import mmap
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

import aiordma

from .helpers import filled
from .producers import ROCM, Producer

NO_FIELD = "not tried in a message, where it means something else"


class Kind(NamedTuple):
    """Each expectation is None for equal values, or else a pattern that the error must match."""

    make: Callable[[bytes], Any]  # from bytes, a multiple of 8192 of them, that are its values
    field: str | None = None  # in a message
    raw: str | None = None  # on a queue of bytes
    source: str | None = None
    destination: str | None = None


def refused(make, cause):
    return Kind(make, cause, cause, cause, cause)


def strided(make, cause="not contiguous"):
    return Kind(make, None, cause, cause, f"{cause}; receive into")


def read_only(make, field=None):
    return Kind(make, field, destination="read-only")


def owned(data, dtype="u1"):
    return np.frombuffer(data, dtype).copy()


def mapped(data, access=mmap.ACCESS_WRITE, over=lambda mapping: mapping, then=None):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=access)
        thing = over(mapping)
        if then == "truncate":
            file.truncate(len(data) - 4096)
        elif then == "close":
            mapping.close()
    return thing


def array_over(memory):
    """Unlike `frombuffer`, this holds no view, so the memory can be closed or resized."""
    return np.ndarray(len(memory), "u1", buffer=memory)


def in_parts(data):
    return [bytearray(data[:9]), bytearray(), owned(data[9:5000]), filled(data[5000:])]


def _after(thing, action):
    action(thing)
    return thing


def _over_closed_buffer(data, over):
    with filled(data) as buffer:
        return over(buffer)


def _over_closed_shared_memory(data):
    shared = SharedMemory(create=True, size=len(data))
    shared.unlink()
    return _after(array_over(shared.buf), lambda _: shared.close())


def _view_of_resized(data, view=lambda whole: whole[:]):
    whole = owned(data)
    return _after(view(whole), lambda _: whole.resize(1, refcheck=False))


def _registered_then_resized(data):
    whole = owned(data)
    return _after(aiordma.register(whole), lambda _: whole.resize(1, refcheck=False))


def arrays():
    not_a_field, outside = "not a type that a message can hold", "reach outside"
    gone = "freed, resized or moved"
    return {
        "bytes": read_only(bytes),
        "bytearray": Kind(bytearray),
        "memoryview": Kind(lambda d: memoryview(bytearray(d))),
        "memoryview of floats": Kind(lambda d: memoryview(owned(d, "f4").reshape(2, -1))),
        "strided memoryview": Kind(
            lambda d: memoryview(owned(d).repeat(2))[::2],
            "not contiguous",
            None,
            "not contiguous",
            "receive into bytearray",
        ),
        "released memoryview": refused(
            lambda d: _after(memoryview(d), memoryview.release), "released"
        ),
        "memoryview of objects": refused(
            lambda d: memoryview(np.array([None, d], "O")), "pointers"
        ),
        "array.array": Kind(lambda d: array.array("I", d), not_a_field),
        "ctypes": Kind(lambda d: (ctypes.c_ubyte * len(d)).from_buffer_copy(d), not_a_field),
        "Buffer": Kind(filled, not_a_field),
        "list": Kind(in_parts, NO_FIELD),
        "registered list": Kind(lambda d: aiordma.register(in_parts(d)), not_a_field),
        "mmap": Kind(mapped, not_a_field),
        "read-only mmap": read_only(lambda d: mapped(d, mmap.ACCESS_READ), not_a_field),
        "truncated mmap": refused(lambda d: mapped(d, then="truncate"), "truncated")._replace(
            field=not_a_field
        ),
        "view of a truncated mmap": refused(
            lambda d: mapped(d, over=memoryview, then="truncate"), "truncated"
        ),
        "strided view of a truncated mmap": refused(
            lambda d: mapped(d, over=lambda m: memoryview(m)[::2], then="truncate"), "truncated"
        ),
        "array": Kind(lambda d: owned(d, ">u4").reshape(4, -1)),
        "datetimes": Kind(lambda d: owned(d, "M8[ns]")),
        "structured": Kind(lambda d: owned(d, [("a", "u2", (2,)), ("b", [("O", ">i4")])])),
        "recarray with a mask field": Kind(lambda d: owned(d, [("mask", "u1")]).view(np.recarray)),
        "titled field": Kind(lambda d: owned(d, [(("Title", "a"), "u1")]), "has a title"),
        "masked": Kind(lambda d: np.ma.array(owned(d)), "lose its mask"),
        "objects": refused(lambda d: np.array([None, d], "O"), "pointers"),
        "read-only array": read_only(lambda d: np.frombuffer(d, "u1")),
        "transposed": strided(lambda d: np.asfortranarray(owned(d).reshape(4, -1))),
        "reversed": strided(lambda d: owned(d[::-1])[::-1]),
        "as_strided inside": Kind(lambda d: as_strided(owned(d)[:1], (len(d),), (1,))),
        "as_strided past the end": refused(lambda d: as_strided(owned(d), (len(d) + 1,)), outside),
        "as_strided far away": refused(lambda d: as_strided(owned(d), (9,), (1 << 61,)), outside),
        "as_strided backwards": refused(lambda d: as_strided(owned(d), (2,), (-1,)), outside),
        "view of a resized array": refused(_view_of_resized, outside),
        "memoryview of a resized array": refused(
            lambda d: _view_of_resized(d, memoryview), outside
        ),
        "Buffer of a resized array": refused(_registered_then_resized, gone)._replace(
            field=not_a_field
        ),
        "array over an mmap": Kind(lambda d: mapped(d, over=array_over)),
        "array over a closed mmap": refused(
            lambda d: mapped(d, over=array_over, then="close"), "closed"
        ),
        "array over a truncated mmap": refused(
            lambda d: mapped(d, over=array_over, then="truncate"), "truncated"
        ),
        "array over closed SharedMemory": refused(_over_closed_shared_memory, "closed"),
        "array over a cleared bytearray": refused(
            lambda d: _after(array_over(bytearray(d)), lambda a: a.base.clear()), outside
        ),
        "array over a closed Buffer": Kind(lambda d: _over_closed_buffer(d, array_over)),
        "array over a view of a closed Buffer": Kind(
            lambda d: _over_closed_buffer(d, lambda b: array_over(memoryview(b)))
        ),
        "array from DLPack": Kind(lambda d: np.from_dlpack(owned(d)), destination=_DLPACK),
        "DLPack": Kind(lambda d: Producer(owned(d, "f4").reshape(2, -1)), not_a_field),
        "read-only DLPack": read_only(lambda d: Producer(np.frombuffer(d, "u1")), not_a_field),
        "legacy DLPack": read_only(lambda d: Producer(owned(d), version=None), not_a_field),
        "strided DLPack": strided(lambda d: Producer(owned(d).repeat(2)[::2]))._replace(
            field=not_a_field
        ),
        "DLPack on another device": refused(
            lambda d: Producer(owned(d), device=(ROCM, 0)), "on a ROCm device"
        )._replace(field=not_a_field),
        "DLPack of a truncated mmap": refused(
            lambda d: Producer(mapped(d, over=array_over, then="truncate")), "truncated"
        )._replace(field=not_a_field),
    }


_DLPACK = None if np.from_dlpack(np.ones(1)).flags.writeable else "read-only"


def start_one_rank():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def sharded_state():
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    return fully_shard(model, mesh=init_device_mesh("cpu", (1,))).state_dict()


def tensors():
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    mesh = init_device_mesh("cpu", (1,))

    class Subclass(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise AssertionError("nothing should compute with it")

    def over(memory):
        with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory
            return torch.frombuffer(memory, dtype=torch.uint8)

    def plain(data, dtype=torch.int32):
        return over(data).view(dtype).clone()

    def resized(tensor, nbytes=0):
        return _after(tensor, lambda _: tensor.untyped_storage().resize_(nbytes))

    def transposed(data):
        return plain(data).view(4, -1).T.contiguous().T

    def registered_then_freed(data):
        tensor = plain(data)
        return _after(aiordma.register(tensor), lambda _: resized(tensor))

    def fake(data):
        with FakeTensorMode():
            return torch.empty(len(data))

    def escaped(transform, data):
        found = []
        transform(lambda x: found.append(x) or x.sum())(torch.ones(2, len(data)))
        return found[0]

    def quietly(make):
        def made(data):
            with warnings.catch_warnings(action="ignore"):  # of prototypes and deprecations
                return make(data)

        return made

    def wrapper(data):
        return Wrapper._make_wrapper_subclass(Wrapper, [len(data)], strides=[1], storage_offset=2)

    def distributed(make):
        advice = r"to_local\(\).*full_tensor\(\)"
        kind = refused(lambda d: DTensor.from_local(make(d), mesh), advice)
        return kind._replace(destination=r"to_local\(\) for this rank's shard$")

    none, unusual = "no memory", "sparse, nested, quantized"
    return {
        "tensor": Kind(plain),
        "bfloat16": Kind(lambda d: plain(d, torch.bfloat16)),
        "parameter": Kind(lambda d: torch.nn.Parameter(plain(d, torch.float32))),
        "subclass": Kind(lambda d: plain(d).as_subclass(Subclass)),
        "end of a storage": Kind(lambda d: plain(bytes(64) + d)[16:]),
        "shared": Kind(lambda d: plain(d).share_memory_()),
        "from numpy": Kind(lambda d: torch.from_numpy(owned(d))),
        "array of a tensor": Kind(lambda d: plain(d).numpy()),
        "transposed": strided(transposed),
        "negated lazily": strided(lambda d: torch._neg_view(-plain(d)), "lazy view"),
        "axes of one": Kind(lambda d: plain(d).as_strided((1, len(d) // 4, 1), (3, 1, 5))),
        "registered": Kind(lambda d: aiordma.register(plain(d)), "not a type"),
        "over a closed Buffer": Kind(lambda d: _over_closed_buffer(d, over)),
        "over an mmap": Kind(lambda d: mapped(d, over=over)),
        "over a read-only mmap": read_only(lambda d: mapped(d, mmap.ACCESS_READ, over)),
        "registered over a read-only mmap": read_only(
            lambda d: aiordma.register(mapped(d, mmap.ACCESS_READ, over)), "not a type"
        ),
        "over a truncated mmap": refused(
            lambda d: mapped(d, over=over, then="truncate"), "truncated"
        ),
        "DTensor": distributed(plain),
        "transposed DTensor": distributed(transposed),
        "shard of a DTensor": Kind(lambda d: DTensor.from_local(plain(d), mesh).to_local()),
        "freed": refused(lambda d: resized(plain(d)), "storage has been freed"),
        "freed, at an offset": refused(lambda d: resized(plain(d)[4:]), "storage has been freed"),
        "freed and transposed": refused(lambda d: resized(transposed(d)), "storage has been freed"),
        "shrunk": refused(lambda d: resized(plain(d), len(d) - 1), "reach outside"),
        "shrunk and strided": refused(lambda d: resized(plain(d)[::2], len(d) // 2), "outside"),
        "registered, then freed": refused(registered_then_freed, "freed")._replace(
            field="not a type"
        ),
        "wrapper subclass": refused(wrapper, "a Wrapper has no memory"),
        "fake": refused(fake, "a FakeTensor has no memory"),
        "from vmap": refused(lambda d: escaped(torch.vmap, d), none),
        "from functionalize": refused(lambda d: escaped(torch.func.functionalize, d), none),
        "zero tensor": refused(lambda d: torch._efficientzerotensor(len(d)), none),
        "uninitialised": refused(lambda d: torch.nn.UninitializedParameter(), none),
        "meta": refused(lambda d: plain(d).to("meta"), none),
        "sparse": refused(lambda d: plain(d).to_sparse(), unusual),
        "compressed": refused(quietly(lambda d: torch.eye(4).to_sparse_csr()), unusual),
        "nested": refused(quietly(lambda d: torch.nested.nested_tensor([plain(d)])), unusual),
        "quantized": refused(
            quietly(lambda d: torch.quantize_per_tensor(torch.ones(len(d)), 1.0, 0, torch.qint8)),
            unusual,
        ),
    } | (
        {"mkldnn": refused(lambda d: torch.ones(len(d)).to_mkldnn(), unusual)}
        if torch.backends.mkldnn.is_available()
        else {}
    )
