"""Plain tensors are measured in one call where torch allows, and subclasses never. Both agree."""

import warnings

import pytest

import aiordma
from aiordma._memory.views import flat_view, start_of


def outcome(tensor):
    try:
        view = flat_view(tensor)
    except aiordma.AccessError as error:
        return str(error)
    return len(view) and (start_of(view), len(view))


def test_tensors_of_every_dtype_and_layout_are_measured_as_their_subclasses_are():
    torch = pytest.importorskip("torch")

    class Subclass(torch.Tensor):
        pass

    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    whole = torch.zeros(4, 6, 16, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):  # of experimental dtypes
        for dtype in (each for each in dtypes if not str(each).startswith("torch.q")):
            block = whole.view(dtype)
            assert outcome(block) == (whole.data_ptr(), whole.nbytes), dtype
            parts = block[1:], block[1, 2, 0], block[:, :1], block[:1, :1], block[:0], block.mT
            for part in (*parts, block[:1].expand(2, -1, -1)):
                assert outcome(part) == outcome(part.as_subclass(Subclass)), (dtype, part.shape)
    assert "lazy view" in outcome(whole.view(torch.complex64).conj())
