# cython: infer_types=True, nonecheck=True
"""`borrow`, by which grants and transfers use any memory, and the `Loan` that it gives.

It is compiled since it runs for each write, and for each of a thousand tensors in a list.
"""

import os
import sys
import weakref
from collections.abc import Awaitable, Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

from .._base.errors import ClosedError, UnusableMemoryError
from .._base.raw import anchor_of, start_of, view_of
from .._base.raw.anchor import Anchor, Closable
from .finding import SMALL_GAP, directory, gathering, read_only_error
from .found import Found, Run
from .gpu import GpuParts, OnGpu, using_stream
from .parts import blame_part, parts_of
from .pins import Pins, rights
from .spans import Layout, Spans
from .steps import PARTS_PER_LIGHT_STEP, PARTS_PER_STEP, Steps, at_once, paced
from .views import Flat

if TYPE_CHECKING:
    from .buffer import Buffer
    from .reuse import Kept

_Pause = Callable[[], Awaitable[object]]
_Register = Callable[[Flat], "Buffer"]

_NOTHING = Layout()
_ALL_BYTES = (1 << 63) - 1
_STEP, _LIGHT_STEP, _directory = PARTS_PER_STEP, PARTS_PER_LIGHT_STEP, directory  # with C types


class Loan:
    """Memory that a grant or transfer is using, in one part or several. Get one from `borrow`.

    Until it is closed, the memory is kept alive and `Buffer.close` refuses. Neighbours in one
    buffer count as one part.
    """

    keys: dict[Hashable, Any]  # what transports have worked out from the pins, kept for later loans

    def __init__(self) -> None:
        self.layout = Layout.__new__(Layout)
        self.nbytes = 0
        self.pins: list[Pins] = []  # for each part
        self.anchors: list[Anchor] = []  # for each part
        self.own_pins: list[Pins] | None = None  # of memory that lies in no buffer
        self.gpu: OnGpu | None = None
        self.is_unchecked = False  # see `borrow`
        self._id = id(self)  # which, unlike a count, is safe to take back twice
        self._readonly = False
        self._buffers: list[Buffer] = []  # which count this as a use
        self._kept: list[Kept] | None = None  # whose pins it uses
        self._resize_blocks: list[object] | None = None  # of the arrays among those
        self._objections: list[dict[int, int]] | None = None  # the `objectors` that it is in
        self._every: list[Found] | None = None  # for each item, if it is of a list
        # The items as the program gave them, up to the last tensor that may be written to.
        self._items = _NOTHING
        self._item_tensors: list[Any] | None = None  # for each of those, its tensor or None
        self._has_other_items = False  # among those

    def _add(self, found: Found) -> None:
        if not found.nbytes:
            return
        if found.tensor is not None:
            self._add_tensor(found)
        if not (
            self.layout.count
            and self.pins[-1] is found.pins
            and self.anchors[-1] is found.anchor
            and self.layout.join(found.address, found.nbytes)
        ):
            self.layout.append(found.address, found.nbytes)
            self.pins.append(found.pins)
            self.anchors.append(found.anchor)
        self.nbytes += found.nbytes

    def _add_tensor(self, found: Found) -> None:
        if self._item_tensors is None:
            self._items, self._item_tensors = Layout.__new__(Layout), []
        if self._items.nbytes < self.nbytes:
            self._items.append(0, self.nbytes - self._items.nbytes)
            self._item_tensors.append(None)
            self._has_other_items = True
        self._items.append(0, found.nbytes)
        self._item_tensors.append(found.tensor)

    def _use(self, buffer: "Buffer") -> Anchor:
        """Count as a use of `buffer`, and return its anchor."""
        if (anchor := buffer._anchor) is None:
            raise ClosedError("the buffer is closed")
        self._buffers.append(buffer)
        loans = buffer._loans
        loans.add(self._id)
        return anchor

    def _lie_in(self, found: Found, buffer: "Buffer") -> None:
        found.pins, found.anchor = buffer._pins, self._use(buffer)

    def _pin_for_now(self, found: Found, nbytes: int, access: int) -> None:
        """`nbytes` from its start."""
        owner: Any = found.anchor if found.gpu is None else found.view(nbytes)
        if nbytes > found.nbytes:
            found.anchor.check_reach(found.address, nbytes)
        found.pins = Pins(found.address, nbytes, owner, access)
        if self.own_pins is None:
            self.own_pins = []
        self.own_pins.append(found.pins)

    def _pin_run(self, run: Run, access: int, register: _Register | None) -> None:
        lowest = run.lowest
        if register is None:
            self._pin_for_now(lowest, run.end - lowest.address, access)
        else:
            self._lie_in(lowest, register(lowest.view(run.end - lowest.address)))
        for found in run.others or ():
            found.pins, found.anchor = lowest.pins, lowest.anchor

    def _use_kept(self, kept: "Kept", anchor: Any) -> None:
        assert self._kept is not None
        self._kept.append(kept)
        kept.loans += 1
        if (array := anchor.array) is not None:  # as `Pins` does, but only until the call ends
            if self._resize_blocks is None:
                self._resize_blocks = []
            self._resize_blocks.append(weakref.ref(array))

    def _find_keys(self) -> None:
        self.keys = self.pins[0].keys if self.layout.count == 1 else {}

    @property
    def may_share(self) -> bool:
        return self.own_pins is not None and self._kept is None

    def share(self, kept: "dict[Pins, Kept]") -> None:
        """Once, before it is pinned: in place of some of its own pins, use those of a `Kept`."""
        self._kept = []
        if not kept:
            return
        for each, pins in {each: pins for pins, each in kept.items()}.items():
            self._use_kept(each, pins.owner)
        for pins in kept:
            pins.owner.notice_resizes()  # type: ignore[union-attr]  # only host memory is kept
        self.own_pins = [pins for pins in self.own_pins or () if pins not in kept]
        self.pins = [kept[pins].pins if pins in kept else pins for pins in self.pins]
        self._find_keys()

    def narrowing(self, spans: Spans) -> Steps[None]:
        """Steps, before it is pinned, after which it pins little more than `spans` touches.

        A card can reach only that afterwards, since the rest goes under a neighbour's pins.
        """
        old = self.layout
        assert self.own_pins is not None and spans.count and spans.local_end <= old.nbytes
        pieces = yield from old.finding_pieces(spans, SMALL_GAP, _LIGHT_STEP)
        own = set(self.own_pins)
        strays: list[Found] = []
        starts: list[Found] = []
        for part, start, end in pieces:
            found = Found.__new__(Found)
            found.address, found.nbytes = old.address_at(part, start), end - start
            found.pins, found.anchor = self.pins[part], self.anchors[part]
            if found.pins in own and not found.pins.is_on_gpu:  # where a region is dear, not a page
                strays.append(found)
            starts.append(found)
            if len(starts) % _STEP == 0:
                yield
        self.own_pins = [pins for pins in self.own_pins if pins.is_on_gpu] if self.gpu else []
        done = 0
        for run in (yield from gathering(strays)):
            self._pin_run(run, run.lowest.pins.access, None)
            if (done := done + 1) % _STEP == 0:
                yield
        self._cut(old, pieces, starts)

    def _cut(self, old: Layout, pieces: list[tuple[int, int, int]], starts: list[Found]) -> None:
        """Lay out `old` again, so that the pins of each piece serve up to the next piece."""
        layout = Layout.__new__(Layout)
        every_pins, anchors = [], []
        done, pins = 0, starts[0].pins
        for part in range(old.count):
            start, part_end = old.start_of(part), old.start_of(part + 1)
            while start < part_end:
                end = part_end
                if done < len(pieces) and pieces[done][0] == part:
                    pins, done = starts[done].pins, done + 1
                    if done < len(pieces) and pieces[done][0] == part:
                        end = pieces[done][1]
                layout.append(old.address_at(part, start), end - start)
                every_pins.append(pins)
                anchors.append(self.anchors[part])
                start = end
        self.layout, self.pins, self.anchors, self.keys = layout, every_pins, anchors, {}

    def _take_one(self, memory: object, write: bool, remote: bool) -> None:
        found = _directory.find(memory, write, write)
        self.gpu, self._readonly = found.gpu, found.readonly
        if found.buffer is None:
            self._pin_for_now(found, found.nbytes, rights(write, remote))
        else:
            self._lie_in(found, found.buffer)
        self.keys = found.pins.keys
        self._add(found)

    def _taking_list(
        self, parts: list[Any], write: bool, remote: bool, register: _Register | None = None
    ) -> Steps[None]:
        every: list[Found] = []
        strays: list[Found] = []
        on_gpu, keeps_tensors = False, write or register is not None
        for part in parts:
            try:
                found = self._find_item(part, write, keeps_tensors)
            except (TypeError, ValueError, ClosedError) as error:
                raise blame_part(error, len(every)) from None
            every.append(found)
            self._readonly |= found.readonly
            on_gpu |= found.gpu is not None
            if found.buffer is None and found.nbytes:
                strays.append(found)
            if len(every) % _STEP == 0:
                yield
        if strays:
            done, access = 0, rights(write, remote)
            for run in (yield from gathering(strays)):
                self._pin_run(run, access, register)
                if (done := done + 1) % _STEP == 0:
                    yield
        for index in range(len(every)):
            self._add(every[index])
            if (index + 1) % _LIGHT_STEP == 0:
                yield
        self._every = every
        self._find_keys()
        if on_gpu:
            self.gpu = GpuParts([each.view(each.nbytes) for each in every if each.nbytes])

    def _find_item(self, item: object, write: bool, keeps_tensor: bool) -> Found:
        if (found := _directory.find_in_allocated(item, write)) is None:
            found = _directory.find(item, write, keeps_tensor)
        if found.buffer is not None:
            self._lie_in(found, found.buffer)
        return found

    def _take_registered(self, buffer: Any, write: bool, checks_all: bool) -> None:
        """Its list was checked when it was registered, so only ask whether it is still there."""
        self._use(buffer)
        whole: Loan = buffer._whole
        self.layout, self.nbytes, self._readonly = whole.layout, whole.nbytes, whole._readonly
        self.pins, self.anchors, self.keys = whole.pins, whole.anchors, whole.keys
        self._every, self._items = whole._every, whole._items
        self._item_tensors, self._has_other_items = whole._item_tensors, whole._has_other_items
        self.is_unchecked = not checks_all
        try:
            if write and self._readonly:
                raise read_only_error()
            if checks_all:
                self._check(0, self.nbytes, write)
            if whole.gpu is not None:
                self.gpu = whole.gpu.for_caller()
        except UnusableMemoryError:
            self._check_each_item(write)
            raise

    def check_spans(self, spans: Spans, write: bool, most_bytes: int = _ALL_BYTES) -> None:
        """Raise unless the parts that the next `most_bytes` of `spans` touch are still there."""
        layout = self.layout
        try:
            if spans.count >= layout.count and spans.remaining <= most_bytes:
                self._check(0, self.nbytes, write)  # which is no more work than finding them
            else:
                for part in layout.parts_touched(spans, most_bytes):
                    self._check(layout.start_of(part), 1, write)
        except UnusableMemoryError:
            self._check_each_item(write)
            raise

    def _check(self, offset: int, length: int, write: bool) -> None:
        layout, anchors = self.layout, self.anchors
        part = layout.part_at(offset)
        start = layout.start_of(part)
        while part < layout.count and start < offset + length:
            anchor, end = anchors[part], layout.start_of(part + 1)
            anchor.check(layout.address_at(part, start), end - start, write)
            part, start = part + 1, end

    def _check_each_item(self, write: bool) -> None:
        """As `_check`, for the items of a list as it was given, so that an error can name one."""
        for index, found in enumerate(self._every or ()):
            try:
                if write and found.readonly:
                    raise read_only_error()
                if found.nbytes:
                    found.anchor.check(found.address, found.nbytes, write)
            except UnusableMemoryError as error:
                raise blame_part(error, index) from None

    def is_intact(self, offset: int = 0, length: int | None = None) -> bool:
        """Whether that range is still there. A tensor's storage can be freed despite a loan."""
        try:
            self._check(offset, self.nbytes if length is None else length, False)
        except UnusableMemoryError:
            return False
        return self.layout is not _NOTHING

    def views(self, offset: int, length: int) -> list[memoryview]:
        """That range of host memory, as a view of each part that it touches.

        They keep the memory alive but, in case a traceback holds one, are no use of its buffer.
        """
        layout = self.layout
        if self.gpu is not None or not 0 <= length <= layout.nbytes - offset or offset < 0:
            raise IndexError("the range is not in this host memory")
        part, views = layout.part_at(offset), []
        while length:
            step = min(length, layout.start_of(part + 1) - offset)
            address = layout.address_at(part, offset)
            views.append(view_of(address, step, self.anchors[part], self._readonly))
            offset, length, part = offset + step, length - step, part + 1
        return views

    def tensors_touched(self, spans: Spans) -> list[Any]:
        """Of those that it was made of. `spans` must not be empty."""
        if (every := self._item_tensors) is None:
            return []
        if spans.count == 1:
            return self.tensors_in(spans.local_end - spans.total, spans.local_end)
        touched = self._items.parts_touched(spans, _ALL_BYTES)
        return [every[index] for index in touched if every[index] is not None]

    def tensors_in(self, start: int, end: int) -> list[Any]:
        """Those that it was made of, and that have a byte in that range."""
        if self._item_tensors is None or not 0 <= start < min(end, self._items.nbytes):
            return []
        found = self._item_tensors[self._items.part_at(start) : self._items.part_at(end - 1) + 1]
        return [each for each in found if each is not None] if self._has_other_items else found

    def forbid_resizes(self) -> None:
        """Of its pinned tensors, until it is closed. The peer's card would use the old pages."""
        if self._objections is not None:
            return
        self._objections, process = [], os.getpid()
        for anchor in self.anchors:
            if (objectors := anchor.objectors) is not None:
                self._objections.append(objectors)
                objectors[self._id] = process

    def let_go(self) -> None:
        """Give the memory back to the program, but keep it registered until `close`."""
        for pins in self.own_pins or ():
            pins.let_go()
        self._release_memory()

    @property
    def is_slow_to_close(self) -> bool:
        return self.own_pins is not None and len(self.own_pins) > _STEP

    async def aclose(self, pause: _Pause) -> None:
        """`close`, with pauses. It finishes even if a pause raises."""
        try:
            while self.is_slow_to_close:
                self._unpin_last(_STEP)
                await pause()
        finally:
            self.close()

    def _unpin_last(self, most: int) -> None:
        while self.own_pins and most:
            self.own_pins[-1].close()
            self.own_pins.pop()
            most -= 1

    def close(self) -> None:
        """Every step can be repeated, so a second call finishes one that was interrupted."""
        self.layout = _NOTHING
        if self.own_pins:
            self._unpin_last(len(self.own_pins))
        while self._kept:
            self._kept.pop().loans -= 1
        self._release_memory()

    def _release_memory(self) -> None:
        self.layout = _NOTHING
        self._every = self.gpu = None
        self.anchors = None  # type: ignore[assignment]  # it has no parts now
        self._item_tensors = self._resize_blocks = None
        while self._objections:
            self._objections[-1].pop(self._id, None)
            self._objections.pop()
        while self._buffers:
            buffer = self._buffers[-1]
            loans = buffer._loans
            loans.discard(self._id)
            if buffer._closing:
                buffer._close_if_unused()
            self._buffers.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def __del__(self) -> None:
        if (self.own_pins or self._kept or self._objections) and not sys.is_finalizing():
            self.close()


def borrow(
    memory: Any,
    write: bool,
    stream: object = None,
    remote: bool = False,
    register: _Register | None = None,
    checks_all: bool = True,
) -> Loan:
    """A loan of `memory`, which may be a list. What lies in a `Buffer` shares that one's pins.

    `write` says that it will be written to, and `remote` that the peer will access it directly.
    On a GPU it will wait for `stream`, or else for the caller's current one.
    `register` may make a `Buffer` of each view that a list would otherwise pin only for this loan.
    Without `checks_all`, the loan of a registered list `is_unchecked`, and needs `check_spans`.
    """
    if stream is not None:
        with using_stream(stream):
            return borrow(memory, write, None, remote, register, checks_all)
    loan = Loan()
    try:
        if isinstance(memory, (list, tuple)):
            at_once(loan._taking_list(parts_of(memory), write, remote, register))
        elif _registered_parts(memory) is not None:
            loan._take_registered(memory, write, checks_all)
        else:
            loan._take_one(memory, write, remote)
    except BaseException:
        loan.close()
        raise
    return loan


async def borrow_list(
    memory: Any, write: bool, stream: object, remote: bool, pause: _Pause
) -> Loan:
    """`borrow`, for a list that may be long. It awaits `pause` between steps."""
    loan = Loan()
    try:
        with nullcontext() if stream is None else using_stream(stream):
            await paced(loan._taking_list(parts_of(memory), write, remote), pause)
    except BaseException:
        loan.close()
        raise
    return loan


def loan_to_peer(parts: "list[tuple[Flat, Buffer | None, Kept | None]]") -> Loan:
    """A loan whose key can only read. Each part is a flat view, its `Buffer` and its `Kept`."""
    loan, on_gpu = Loan(), False
    loan._kept, loan._readonly = [], True
    try:
        for view, buffer, kept in parts:
            found = Found.__new__(Found)
            found.address, found.nbytes = start_of(view), len(view)
            if isinstance(view, memoryview):
                found.anchor = anchor_of(view)
            else:
                found.gpu, found.anchor, on_gpu = view, view.anchor, True
            if buffer is not None:
                found.anchor = loan._use(buffer)
            if kept is None:
                loan._pin_for_now(found, found.nbytes, rights(False, True))
            else:
                found.pins = kept.pins
                loan._use_kept(kept, found.anchor)
                found.anchor.notice_resizes()
            loan._add(found)
        loan._find_keys()
        if on_gpu:
            loan.gpu = GpuParts([view for view, _, _ in parts])
    except BaseException:
        loan.close()
        raise
    return loan


def is_long_list(memory: object) -> bool:
    """Whether `borrow` would hold up the loop. A registered list counts only inside another."""
    if not isinstance(memory, (list, tuple)):
        return False
    count = len(memory)
    for item in memory:
        if count > _STEP:
            break
        if (parts := _registered_parts(item)) is not None:
            count += len(parts)
    return count > _STEP


def _registered_parts(memory: object) -> list[Any] | None:
    if not isinstance(memory, Closable):
        return None
    buffer = memory  # with its C type
    return buffer._parts
