"""`borrow`, by which grants and transfers use any memory, and the `Loan` that it gives.

It is compiled since it runs for each write, and for each of a thousand tensors in a list.
"""

import sys

cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiordma._memory.spans cimport Layout, Spans, part_at

from aiordma._base.errors import ClosedError, UnusableMemoryError
from aiordma._base.raw import Closable, plain_range, tensor_behind, view_of
from aiordma._memory.gpu import GpuMemory, GpuParts, using_stream
from aiordma._memory.parts import blame_part, gathered, parts_of
from aiordma._memory.pins import Pins, rights
from aiordma._memory.views import anchor_under, flat_view, start_of

include "directory.pxi"

cdef Layout NOTHING = Layout()


@cython.final
cdef class Loan:
    """Memory that a grant or transfer is using, in one part or several. Get one from `borrow`.

    Until it is closed, the memory is kept alive and `Buffer.close` refuses. Neighbours in one
    buffer count as one part.
    """

    cdef readonly Layout layout
    cdef readonly int64_t nbytes
    cdef readonly list pins  # for each part
    cdef readonly dict keys  # what transports have worked out from the pins, kept for later loans
    cdef readonly object gpu
    cdef bint readonly
    cdef list anchors  # for each part
    cdef list buffers  # which count this as a use
    cdef list own_pins  # of memory that lies in no buffer
    cdef object lender
    cdef list of_tensors  # each `Found` that has a tensor, in order. None if there is none

    cdef int add_found(self, Found found) except -1:
        if found.tensor is not None and found.nbytes:
            found.offset = self.nbytes
            if self.of_tensors is None:
                self.of_tensors = []
            self.of_tensors.append(found)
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

    cdef pin_for_now(self, view, bint write, bint remote):
        pins = Pins(start_of(view), len(view), view, rights(write, remote))
        if self.own_pins is None:
            self.own_pins = []
        self.own_pins.append(pins)
        return pins

    cdef int take_one(self, memory, bint write, bint remote) except -1:
        cdef Found found = find(memory, write, write)
        self.lender, self.readonly = found.lender, found.readonly
        if type(found.lender) is GpuMemory:
            self.gpu = found.lender
        if found.buffer is None:
            pins, anchor = self.pin_for_now(found.lender, write, remote), anchor_under(found.lender)
        else:
            pins, anchor = found.buffer._pins, self.use(found.buffer)
        self.keys, found.pins, found.anchor = pins.keys, pins, anchor
        return self.add_found(found)

    cdef int take_list(self, list parts, list homes, bint write, bint remote) except -1:
        cdef Found found
        cdef list every = [], strays = []
        cdef bint on_gpu = False
        for part in parts:
            try:
                if homes is None:
                    found = find_in_allocated(part, write) or find(part, write, write)
                else:
                    found = find(part, write, True)  # for later loans, which may write
                    found.buffer = homes[len(every)]
                if found.buffer is not None:
                    found.pins, found.anchor = found.buffer._pins, self.use(found.buffer)
            except (TypeError, ValueError, ClosedError) as error:
                raise blame_part(error, len(every)) from None
            every.append(found)
            self.readonly |= found.readonly
            on_gpu |= type(found.lender) is GpuMemory
            if found.buffer is None and found.nbytes:
                strays.append(found)
        for whole, members in gathered([found.lender for found in strays]) if strays else ():
            pins, anchor = self.pin_for_now(whole, write, remote), anchor_under(whole)
            for index in members:
                found = strays[index]
                found.pins, found.anchor = pins, anchor
        for found in every:
            self.add_found(found)
        self.lender = every
        self.keys = self.pins[0].keys if self.layout.count == 1 else {}
        if on_gpu:
            self.gpu = GpuParts([found.view() for found in every if found.nbytes])
        return 0

    cdef int take_registered(self, buffer, bint write) except -1:
        """Its list was checked when it was registered, so only ask whether it is still there."""
        self.use(buffer)
        cdef Loan whole = buffer._whole
        try:
            require_writable(write, whole.readonly)
            whole.check(0, whole.nbytes, write)
        except UnusableMemoryError:
            whole.check_each_item(write)
            raise
        self.layout, self.nbytes, self.readonly = whole.layout, whole.nbytes, whole.readonly
        self.pins, self.anchors, self.keys = whole.pins, whole.anchors, whole.keys
        self.lender, self.of_tensors = whole.lender, whole.of_tensors
        if whole.gpu is not None:
            self.gpu = whole.gpu.for_caller()
        return 0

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
        for index, found in enumerate(self.lender):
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

    def tensors(self, Spans spans=None):
        """The tensors that it was made of, or those that `spans` touch. None if it has none."""
        cdef list every = self.of_tensors
        cdef Found found
        if every is None:
            return None
        if spans is None or len(every) == 1:
            return [found.tensor for found in every]
        cdef dict touched = {}
        cdef Py_ssize_t index
        for number in range(spans.count):
            span = spans.items[number]
            index = first_ending_after(every, span.local)
            while index < len(every) and (<Found>every[index]).offset < span.local + span.length:
                found = <Found>every[index]
                touched[found] = found.tensor
                index += 1
        return list(touched.values())

    cpdef close(self):
        """Every step can be repeated, so a second call finishes one that was interrupted."""
        self.layout = NOTHING
        self.lender = self.gpu = self.anchors = self.of_tensors = None
        while self.own_pins:
            self.own_pins[-1].close()
            self.own_pins.pop()
        while self.buffers:
            buffer = self.buffers[-1]
            (<set?>buffer._loans).discard(<uint64_t><void *>self)
            if buffer._closing:
                buffer._close_if_unused()
            self.buffers.pop()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close()

    def __del__(self):
        if self.own_pins and not sys.is_finalizing():
            self.close()


@cython.final
@cython.freelist(8)
cdef class Found:
    """One buffer, array or tensor that has been checked, and the `Buffer` that it lies in."""

    cdef uint64_t address
    cdef int64_t nbytes
    cdef bint readonly
    cdef object lender  # a flat view, or a `Buffer` on the host
    cdef object buffer, pins, anchor
    cdef object tensor  # that autograd must be told of a write to
    cdef int64_t offset  # in the loan

    cdef view(self):
        if self.lender is self.buffer:
            return view_of(self.address, self.nbytes, self.anchor, self.readonly)
        return self.lender


cdef Py_ssize_t first_ending_after(list every, int64_t offset) noexcept:
    cdef Py_ssize_t low = 0, high = len(every), middle
    while low < high:
        middle = (low + high) >> 1
        if (<Found>every[middle]).offset + (<Found>every[middle]).nbytes <= offset:
            low = middle + 1
        else:
            high = middle
    return low


cdef Found find(memory, bint write, bint keeps_tensor):
    cdef Found found = Found.__new__(Found)
    if isinstance(memory, Closable):
        found.address, found.nbytes = memory._address, memory._nbytes
        found.readonly = memory._readonly
        found.lender = found.buffer = memory
        if memory._gpu is not None:
            found.lender = flat_view(memory)
        elif (anchor := memory._anchor) is not None:
            anchor.check(found.address, found.nbytes, write and not found.readonly)
    else:
        found.lender = view = flat_view(memory, write)
        found.address, found.nbytes, found.readonly = start_of(view), len(view), view.readonly
        buffer = _directory.containing(found.address, found.nbytes)
        if buffer is not None and not (write and buffer._readonly):
            found.buffer = buffer
    require_writable(write, found.readonly)
    if keeps_tensor:
        lender = found.lender
        found.tensor = tensor_behind(lender.anchor if type(lender) is GpuMemory else lender)
    return found


cdef Found find_in_allocated(memory, bint write):
    """A tensor in host memory from `allocate`, or None. Only its buffer can free that memory, so
    the questions about its storage are skipped, which take most of the time for a list of layers.
    """
    if (where := plain_range(memory)) is None:
        return None
    cdef Found found = Found.__new__(Found)
    found.address, found.nbytes = <tuple>where
    found.tensor = memory if write else None
    found.lender = found.buffer = buffer = _directory.containing(found.address, found.nbytes)
    return found if buffer is not None and buffer._pins.fd >= 0 else None


cdef inline int require_writable(bint write, bint readonly) except -1:
    if write and readonly:
        raise UnusableMemoryError("the memory is read-only, and it would have to be written to")
    return 0


def borrow(memory, bint write, stream=None, bint remote=False, list homes=None):
    """A loan of `memory`, which may be a list. What lies in a `Buffer` shares that one's pins.

    `write` says that it will be written to, and `remote` that the peer will access it directly.
    On a GPU it will wait for `stream`, or else for the caller's current one.
    `homes` may name the buffer of each part of a list.
    """
    if stream is not None:
        with using_stream(stream):
            return borrow(memory, write, None, remote, homes)
    cdef Loan loan = Loan.__new__(Loan)
    loan.layout, loan.pins, loan.anchors, loan.buffers = Layout.__new__(Layout), [], [], []
    try:
        if isinstance(memory, (list, tuple)):
            loan.take_list(parts_of(memory), homes, write, remote)
        elif isinstance(memory, Closable) and memory._parts is not None:
            loan.take_registered(memory, write)
        else:
            loan.take_one(memory, write, remote)
    except BaseException:
        loan.close()
        raise
    return loan
