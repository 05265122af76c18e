# Part of receiver.pyx: copying a message's large parts out of its sender's memory, on an OFFER.

from aiordma._memory.spans cimport Layout, Spans

from aiordma._base.raw import address_of
from aiordma._memory import staging


@cython.final
cdef class Pull:
    """Fills the gaps that a message's pieces left, in order, from what is on offer."""

    cdef Assembly assembly
    cdef object offer, request
    cdef Spans spans  # from offsets in the message to offsets in the offer
    cdef bint has_moved_out

    def __init__(self, Assembly assembly, offer, request):
        self.assembly, self.offer, self.request, self.spans = assembly, offer, request, Spans()
        for start, end in assembly.gaps:
            self.spans.add(start, self.spans.total, end - start)
        if offer is not None and offer.nbytes != self.spans.total:
            raise ProtocolError("it offered more or less than its message lacks")

    cdef bint copy_some(self) except -1:
        """One slice, or none if the message is busy moving. False if it cannot go on."""
        cdef Spans spans = self.spans
        placement = self.assembly.placement
        if self.offer is None or self.assembly.has_ended:
            return False
        if placement is None:
            return self.offer.copy(layout_of(self.assembly.view), spans)
        if placement.is_moving:
            return True
        if placement.moved_to is not None and not self.has_moved_out:
            self.has_moved_out = True
            spans.rewind()
        if placement.is_staged:
            return self.copy_to_stage(placement)
        # Wherever the gaps are, the next slice lies in this range of the message.
        reach = self.offer.slice_bytes + self.assembly.size - spans.total
        layout = placement.layout(spans.total - spans.remaining, reach)
        return layout is not None and self.offer.copy(layout, spans)

    cdef bint copy_to_stage(self, placement) except -1:
        cdef Spans some = Spans()
        ((offset, offered, length),) = self.spans.take(staging.CHUNK, 1)
        if (view := placement.locate(offset, length)) is None:
            return False
        some.add(0, offered, length)
        while some.remaining:
            if not self.offer.copy(layout_of(view), some):
                return False
        return True


cdef Layout layout_of(view):
    cdef Layout layout = Layout()
    layout.append(address_of(view), len(view))
    return layout
