"""`borrow`, by which grants and transfers use any memory, and the `Loan` that it gives.

It is compiled since it runs for each write, and for each of a thousand tensors in a list.
"""

import os
import sys
import weakref
from contextlib import nullcontext

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.stdlib cimport calloc, free

from aiordma._memory.spans cimport Layout, Spans, part_at

from aiordma._base.errors import ClosedError, UnusableMemoryError
from aiordma._base.raw import Closable, anchor_of, plain_range, view_of
from aiordma._memory.gpu import GpuMemory, GpuParts, using_stream
from aiordma._memory.parts import blame_part, parts_of
from aiordma._memory.pins import Pins, rights
from aiordma._memory.steps import PARTS_PER_STEP, at_once, paced
from aiordma._memory.views import flat_view, start_of

cdef Layout NOTHING = Layout()
cdef Py_ssize_t STEP = PARTS_PER_STEP
cdef Py_ssize_t LIGHT_STEP = 16 * STEP  # for work that stays in compiled code

include "directory.pxi"
include "finding.pxi"


@cython.final
cdef class Loan:
    """Memory that a grant or transfer is using, in one part or several. Get one from `borrow`.

    Until it is closed, the memory is kept alive and `Buffer.close` refuses. Neighbours in one
    buffer count as one part.
    """

    cdef int add_found(self, Found found) except -1:
        if found.tensor is not None and found.nbytes:
            if self.items is None:
                self.items, self.item_tensors = Layout.__new__(Layout), []
            if self.items.nbytes < self.nbytes:
                self.items.append(0, self.nbytes - self.items.nbytes)
                self.item_tensors.append(None)
                self.has_other_items = True
            self.items.append(0, found.nbytes)
            self.item_tensors.append(found.tensor)
        return self.add(found.address, found.nbytes, found.pins, found.anchor)

    cdef int add(self, uint64_t address, int64_t nbytes, pins, anchor) except -1:
        cdef Layout layout = self.layout
        cdef Py_ssize_t last = layout.count - 1
        if not nbytes:
            return 0
        if (
            layout.count
            and address == layout.parts[last].address + (layout.nbytes - layout.parts[last].start)
            and self.pins[last] is pins
            and self.anchors[last] is anchor
        ):
            layout.extend_last(nbytes)
        else:
            layout.append(address, nbytes)
            self.pins.append(pins)
            self.anchors.append(anchor)
        self.nbytes += nbytes
        return 0

    cdef use(self, buffer):
        """Count as a use of `buffer`, and return its anchor."""
        if (anchor := buffer._anchor) is None:
            raise ClosedError("the buffer is closed")
        self.buffers.append(buffer)
        # An id, unlike a count, is safe to take back twice.
        (<set?>buffer._loans).add(<uint64_t><void *>self)
        return anchor

    cdef int lie_in(self, Found found, buffer) except -1:
        found.pins, found.anchor = buffer._pins, self.use(buffer)
        return 0

    cdef int pin_for_now(self, Found found, int64_t nbytes, access) except -1:
        """`nbytes` from its start."""
        owner = found.anchor if found.gpu is None else found.view(nbytes)
        if nbytes > found.nbytes:
            found.anchor.check_reach(found.address, nbytes)
        found.pins = Pins(found.address, nbytes, owner, access)
        if self.own_pins is None:
            self.own_pins = []
        self.own_pins.append(found.pins)
        return 0

    cdef int use_kept(self, kept, anchor) except -1:
        self.kept.append(kept)
        kept.loans += 1
        if (array := anchor.array) is not None:  # as `Pins` does, but only until the call ends
            if self.resize_blocks is None:
                self.resize_blocks = []
            self.resize_blocks.append(weakref.ref(array))
        return 0

    @property
    def may_share(self):
        return self.own_pins is not None and self.kept is None

    def share(self, dict kept not None):
        """Once, before it is pinned: in place of some of its own pins, use those of a `Kept`."""
        self.kept = []
        if not kept:
            return
        for each, pins in {each: pins for pins, each in kept.items()}.items():
            self.use_kept(each, pins.owner)
        for pins in kept:
            pins.owner.notice_resizes()
        self.own_pins = [pins for pins in self.own_pins if pins not in kept]
        self.pins = [kept[pins].pins if pins in kept else pins for pins in self.pins]
        self.keys = self.pins[0].keys if self.layout.count == 1 else {}

    def narrowing(self, Spans spans not None):
        """Steps, before it is pinned, after which it pins little more than `spans` touches.

        A card can reach only that afterwards, since the rest goes under a neighbour's pins.
        """
        cdef Layout old = self.layout
        assert spans.count and spans.local_end <= old.nbytes
        cdef list pieces = (yield from touched_pieces(old, spans))
        cdef list strays = [], starts = []
        cdef set own = set(self.own_pins)
        cdef Py_ssize_t done, index
        cdef int64_t start, end
        cdef Found found
        cdef Run run
        for done, (index, start, end) in enumerate(pieces, 1):
            found = Found.__new__(Found)
            found.address, found.nbytes = address_at(old, index, start), end - start
            found.pins, found.anchor = self.pins[index], self.anchors[index]
            if found.pins in own and not found.pins.is_on_gpu:  # where a region is dear, not a page
                strays.append(found)
            starts.append(found)
            if done % STEP == 0:
                yield
        self.own_pins = [pins for pins in self.own_pins if pins.is_on_gpu] if self.gpu else []
        for done, run in enumerate((yield from gathering(strays)), 1):
            self.pin_for_now(run.lowest, run.end - run.lowest.address, run.lowest.pins.access)
            for found in run.others or ():
                found.pins = run.lowest.pins
            if done % STEP == 0:
                yield
        cdef Layout layout = Layout.__new__(Layout)
        cdef list every_pins = [], anchors = []
        done, pins = 0, (<Found>starts[0]).pins
        for index in range(old.count):
            start = old.parts[index].start
            while start < old.parts[index + 1].start:
                end = old.parts[index + 1].start
                if done < len(pieces) and pieces[done][0] == index:
                    pins, done = (<Found>starts[done]).pins, done + 1
                    if done < len(pieces) and pieces[done][0] == index:
                        end = pieces[done][1]
                layout.append(address_at(old, index, start), end - start)
                every_pins.append(pins)
                anchors.append(self.anchors[index])
                start = end
        self.layout, self.pins, self.anchors, self.keys = layout, every_pins, anchors, {}

    cdef int take_one(self, memory, bint write, bint remote) except -1:
        cdef Found found = find(memory, write, write)
        self.gpu, self.readonly = found.gpu, found.readonly
        if found.buffer is None:
            self.pin_for_now(found, found.nbytes, rights(write, remote))
        else:
            self.lie_in(found, found.buffer)
        self.keys = found.pins.keys
        return self.add_found(found)

    def taking_list(self, list parts, bint write, bint remote, register=None):
        cdef Found found
        cdef Run run
        cdef list every = [], strays = []
        cdef bint on_gpu = False, keeps_tensors = write or register is not None
        cdef Py_ssize_t done
        for part in parts:
            try:
                found = find_in_allocated(part, write) or find(part, write, keeps_tensors)
                if found.buffer is not None:
                    self.lie_in(found, found.buffer)
            except (TypeError, ValueError, ClosedError) as error:
                raise blame_part(error, len(every)) from None
            every.append(found)
            self.readonly |= found.readonly
            on_gpu |= found.gpu is not None
            if found.buffer is None and found.nbytes:
                strays.append(found)
            if len(every) % STEP == 0:
                yield
        runs, access = (yield from gathering(strays)) if strays else (), rights(write, remote)
        for done, run in enumerate(runs, 1):
            if register is None:
                self.pin_for_now(run.lowest, run.end - run.lowest.address, access)
            else:
                self.lie_in(run.lowest, register(run.lowest.view(run.end - run.lowest.address)))
            for found in run.others or ():
                found.pins, found.anchor = run.lowest.pins, run.lowest.anchor
            if done % STEP == 0:
                yield
        for done, found in enumerate(every, 1):
            self.add_found(found)
            if done % LIGHT_STEP == 0:
                yield
        self.every = every
        self.keys = self.pins[0].keys if self.layout.count == 1 else {}
        if on_gpu:
            self.gpu = GpuParts([found.view(found.nbytes) for found in every if found.nbytes])

    cdef int take_registered(self, buffer, bint write, bint checks_all) except -1:
        """Its list was checked when it was registered, so only ask whether it is still there."""
        self.use(buffer)
        cdef Loan whole = buffer._whole
        self.layout, self.nbytes, self.readonly = whole.layout, whole.nbytes, whole.readonly
        self.pins, self.anchors, self.keys = whole.pins, whole.anchors, whole.keys
        self.every, self.items, self.item_tensors = whole.every, whole.items, whole.item_tensors
        self.has_other_items, self.is_unchecked = whole.has_other_items, not checks_all
        try:
            require_writable(write, self.readonly)
            if checks_all:
                self.check(0, self.nbytes, write)
            if whole.gpu is not None:
                self.gpu = whole.gpu.for_caller()
        except UnusableMemoryError:
            self.check_each_item(write)
            raise
        return 0

    def check_spans(self, Spans spans not None, bint write, int64_t most_bytes=INT64_MAX):
        """Raise unless the parts that the next `most_bytes` of `spans` touch are still there."""
        cdef Layout layout = self.layout
        cdef Py_ssize_t index
        try:
            if spans.count >= layout.count and spans.remaining <= most_bytes:
                self.check(0, self.nbytes, write)  # which is no more work than finding them
            else:
                for index in parts_touched(layout, spans, most_bytes):
                    self.check(layout.parts[index].start, 1, write)
        except UnusableMemoryError:
            if self.every is not None:
                self.check_each_item(write)
            raise

    cdef int check(self, int64_t offset, int64_t length, bint write) except -1:
        cdef Layout layout = self.layout
        cdef list anchors = self.anchors
        cdef Py_ssize_t index = part_at(layout, offset)
        while index < layout.count and layout.parts[index].start < offset + length:
            nbytes = layout.parts[index + 1].start - layout.parts[index].start
            anchors[index].check(layout.parts[index].address, nbytes, write)
            index += 1
        return 0

    cdef int check_each_item(self, bint write) except -1:
        """As `check`, for the items of a list as it was given, so that an error can name one."""
        cdef Found found
        for index, found in enumerate(self.every):
            try:
                require_writable(write, found.readonly)
                if found.nbytes:
                    found.anchor.check(found.address, found.nbytes, write)
            except UnusableMemoryError as error:
                raise blame_part(error, index) from None
        return 0

    def is_intact(self, int64_t offset=0, length=None):
        """Whether that range is still there. A tensor's storage can be freed despite a loan."""
        try:
            self.check(offset, self.nbytes if length is None else length, False)
        except UnusableMemoryError:
            return False
        return self.layout is not NOTHING

    def views(self, int64_t offset, int64_t length):
        """That range of host memory, as a view of each part that it touches.

        They keep the memory alive but, in case a traceback holds one, are no use of its buffer.
        """
        cdef Layout layout = self.layout
        if self.gpu is not None or not 0 <= length <= layout.nbytes - offset or offset < 0:
            raise IndexError("the range is not in this host memory")
        cdef Py_ssize_t index = part_at(layout, offset)
        cdef int64_t step
        cdef list views = []
        while length:
            step = min(length, layout.parts[index + 1].start - offset)
            address = layout.parts[index].address + (offset - layout.parts[index].start)
            views.append(view_of(address, step, self.anchors[index], self.readonly))
            offset, length, index = offset + step, length - step, index + 1
        return views

    cdef list tensors_touched(self, Spans spans):
        """Of those that it was made of. `spans` must not be empty."""
        cdef list every = self.item_tensors
        if every is None or spans.count == 1:
            return self.tensors_in(spans.items[0].local, spans.local_end)
        touched = parts_touched(self.items, spans, INT64_MAX)
        return [every[index] for index in touched if every[index] is not None]

    cpdef list tensors_in(self, int64_t start, int64_t end):
        """Those that it was made of, and that have a byte in that range."""
        if self.item_tensors is None or not 0 <= start < min(end, self.items.nbytes):
            return []
        found = self.item_tensors[part_at(self.items, start) : part_at(self.items, end - 1) + 1]
        return [each for each in found if each is not None] if self.has_other_items else found

    def forbid_resizes(self):
        """Of its pinned tensors, until it is closed. The peer's card would use the old pages."""
        if self.objections is not None:
            return
        self.objections, process, me = [], os.getpid(), id(self)
        for anchor in self.anchors:
            if (objectors := anchor.objectors) is not None:
                self.objections.append(objectors)
                objectors[me] = process

    def let_go(self):
        """Give the memory back to the program, but keep it registered until `close`."""
        for pins in self.own_pins or ():
            pins.let_go()
        self.release_memory()

    @property
    def is_slow_to_close(self):
        return self.own_pins is not None and len(self.own_pins) > STEP

    async def aclose(self, pause):
        """`close`, with pauses. It finishes even if a pause raises."""
        try:
            while self.is_slow_to_close:
                self.unpin_last(STEP)
                await pause()
        finally:
            self.close()

    cdef int unpin_last(self, Py_ssize_t most) except -1:
        while self.own_pins and most:
            self.own_pins[-1].close()
            self.own_pins.pop()
            most -= 1
        return 0

    cpdef close(self):
        """Every step can be repeated, so a second call finishes one that was interrupted."""
        self.layout = NOTHING
        if self.own_pins:
            self.unpin_last(len(self.own_pins))
        while self.kept:
            self.kept.pop().loans -= 1
        self.release_memory()

    cdef int release_memory(self) except -1:
        self.layout = NOTHING
        self.every = self.gpu = self.anchors = self.item_tensors = self.resize_blocks = None
        while self.objections:
            (<dict>self.objections[-1]).pop(id(self), None)
            self.objections.pop()
        while self.buffers:
            buffer = self.buffers[-1]
            (<set?>buffer._loans).discard(<uint64_t><void *>self)
            if buffer._closing:
                buffer._close_if_unused()
            self.buffers.pop()
        return 0

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close()

    def __del__(self):
        if (self.own_pins or self.kept or self.objections) and not sys.is_finalizing():
            self.close()


cdef inline uint64_t address_at(Layout layout, Py_ssize_t part, int64_t offset) noexcept:
    return layout.parts[part].address + (offset - layout.parts[part].start)


cdef list parts_touched(Layout layout, Spans spans, int64_t most_bytes):
    """The index of each part that the local side of the next `most_bytes` of `spans` touches."""
    cdef Py_ssize_t number = spans.cursor.index, index
    cdef int64_t start, end, within = spans.cursor.within
    cdef list touched = []
    cdef char *is_touched = <char *>calloc(layout.count + 1, 1)
    if is_touched == NULL:
        raise MemoryError
    try:
        while number < spans.count and most_bytes and len(touched) < layout.count:
            start = spans.items[number].local + within
            end = start + min(spans.items[number].length - within, most_bytes)
            index = part_at(layout, start) if start < layout.nbytes else layout.count
            while index < layout.count and layout.parts[index].start < end:
                if not is_touched[index]:
                    is_touched[index] = True
                    touched.append(index)
                index += 1
            number, within, most_bytes = number + 1, 0, most_bytes - (end - start)
    finally:
        free(is_touched)
    return touched


cpdef Loan borrow(
    memory, bint write, stream=None, bint remote=False, register=None, bint checks_all=True
):
    """A loan of `memory`, which may be a list. What lies in a `Buffer` shares that one's pins.

    `write` says that it will be written to, and `remote` that the peer will access it directly.
    On a GPU it will wait for `stream`, or else for the caller's current one.
    `register` may make a `Buffer` of each view that a list would otherwise pin only for this loan.
    Without `checks_all`, the loan of a registered list `is_unchecked`, and needs `check_spans`.
    """
    if stream is not None:
        with using_stream(stream):
            return borrow(memory, write, None, remote, register, checks_all)
    cdef Loan loan = new_loan()
    try:
        if isinstance(memory, (list, tuple)):
            at_once(loan.taking_list(parts_of(memory), write, remote, register))
        elif isinstance(memory, Closable) and memory._parts is not None:
            loan.take_registered(memory, write, checks_all)
        else:
            loan.take_one(memory, write, remote)
    except BaseException:
        loan.close()
        raise
    return loan


async def borrow_list(memory, bint write, stream, bint remote, pause):
    """`borrow`, for a list that may be long. It awaits `pause` between steps."""
    cdef Loan loan = new_loan()
    try:
        with nullcontext() if stream is None else using_stream(stream):
            await paced(loan.taking_list(parts_of(memory), write, remote), pause)
    except BaseException:
        loan.close()
        raise
    return loan


def loan_to_peer(list parts not None):
    """A loan whose key can only read. Each part is a flat view, its `Buffer` and its `Kept`."""
    cdef Loan loan = new_loan()
    cdef Found found
    cdef bint on_gpu = False
    loan.kept, loan.readonly = [], True
    try:
        for view, buffer, kept in parts:
            found = Found.__new__(Found)
            found.address, found.nbytes = start_of(view), len(view)
            if type(view) is GpuMemory:
                found.gpu, found.anchor, on_gpu = view, view.anchor, True
            else:
                found.anchor = anchor_of(view)
            if buffer is not None:
                found.anchor = loan.use(buffer)
            if kept is None:
                loan.pin_for_now(found, found.nbytes, rights(False, True))
            else:
                found.pins = kept.pins
                loan.use_kept(kept, found.anchor)
                found.anchor.notice_resizes()
            loan.add_found(found)
        loan.keys = loan.pins[0].keys if loan.layout.count == 1 else {}
        if on_gpu:
            loan.gpu = GpuParts([view for view, _, _ in parts])
    except BaseException:
        loan.close()
        raise
    return loan


cdef inline Loan new_loan():
    cdef Loan loan = Loan.__new__(Loan)
    loan.layout, loan.pins, loan.anchors, loan.buffers = Layout.__new__(Layout), [], [], []
    return loan


def is_long_list(memory):
    """Whether `borrow` would hold up the loop. A registered list counts only inside another."""
    if not isinstance(memory, (list, tuple)):
        return False
    cdef Py_ssize_t count = len(memory)
    for item in memory:
        if count > STEP:
            break
        if PyObject_TypeCheck(item, <PyTypeObject *>Closable) and item._parts is not None:
            count += len(item._parts)
    return count > STEP
