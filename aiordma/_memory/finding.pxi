# Part of loan.pyx: finding where one part of some memory lies, and which parts to pin together.

from operator import attrgetter

cdef int64_t SMALL_GAP = 64 << 10  # pinning this much between two parts is cheaper than a region
cdef int64_t STRETCH = 256 << 10  # between pages, which are too many for a region each


@cython.final
@cython.no_gc  # a long list would otherwise start full collections, which hold up the loop
@cython.freelist(8)
cdef class Found:
    """One buffer, array or tensor that has been checked, and the `Buffer` that it lies in."""

    cdef view(self, int64_t nbytes):
        """From its start. Its anchor follows the whole allocation, so it serves for more too."""
        if nbytes > self.nbytes:
            self.anchor.check_reach(self.address, nbytes)
        if self.gpu is None:
            return view_of(self.address, nbytes, self.anchor, self.readonly)
        return self.gpu if nbytes == self.nbytes else self.gpu.extended(nbytes)


cdef Found find(memory, bint write, bint keeps_tensor):
    cdef Found found = Found.__new__(Found)
    if isinstance(memory, Closable):
        found.address, found.nbytes = memory._address, memory._nbytes
        found.readonly, found.buffer, found.anchor = memory._readonly, memory, memory._anchor
        if memory._gpu is not None:
            found.gpu = flat_view(memory)
        elif found.anchor is not None:
            found.anchor.check(found.address, found.nbytes, write and not found.readonly)
    else:
        view = flat_view(memory, write)
        found.address, found.nbytes, found.readonly = start_of(view), len(view), view.readonly
        if type(view) is GpuMemory:
            found.gpu, found.anchor = view, view.anchor
        else:
            found.anchor = anchor_of(view)
        buffer = _directory.containing(found.address, found.nbytes)
        if buffer is not None and not (write and buffer._readonly):
            found.buffer = buffer
    require_writable(write, found.readonly)
    if keeps_tensor and found.anchor is not None:
        found.tensor = found.anchor.tensor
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
    found.buffer = buffer = _directory.containing(found.address, found.nbytes)
    return found if buffer is not None and buffer._pins.fd >= 0 else None


cdef inline int require_writable(bint write, bint readonly) except -1:
    if write and readonly:
        raise UnusableMemoryError("the memory is read-only, and it would have to be written to")
    return 0


@cython.final
@cython.no_gc
cdef class Run:
    """Parts that lie near each other in one allocation, in order. They are pinned together.

    A region costs a call to the kernel and an entry in the card's cache, whatever its size.
    """

    cdef Found lowest
    cdef list others
    cdef uint64_t end

    cdef bint takes(self, Found found) except -1:
        if <int64_t>(found.address - self.end) > max(found.nbytes, SMALL_GAP):
            return False
        if self.others is None:
            self.others = []
        self.others.append(found)
        self.end = max(self.end, found.address + found.nbytes)
        return True


cdef Run run_from(Found lowest):
    cdef Run run = Run.__new__(Run)
    run.lowest, run.end = lowest, lowest.address + lowest.nbytes
    return run


def gathering(list parts):
    """Steps that return the `Run`s of `parts`."""
    cdef dict by_allocation = {}  # a `Found`, or a list of several
    cdef list runs = []
    cdef Found found
    cdef Run run
    cdef Py_ssize_t done
    for done, found in enumerate(parts, 1):
        allocation = found.anchor.allocation or id(found)
        others = by_allocation.setdefault(key := 2 * allocation + found.readonly, found)
        if type(others) is list:
            others.append(found)
        elif others is not found:
            by_allocation[key] = [others, found]
        if done % LIGHT_STEP == 0:
            yield
    for done, group in enumerate(by_allocation.values(), 1):
        run = None
        for found in sorted(group, key=attrgetter("address")) if type(group) is list else (group,):
            if run is None or not run.takes(found):
                runs.append(run := run_from(found))
        if done % LIGHT_STEP == 0:
            yield
    return runs


def touched_pieces(Layout layout, Spans spans):
    """Steps that return what `spans` touch on this side, in order, as (part, start, end).

    Spans that start in one `STRETCH` are joined, which sorts any number of them in one pass.
    """
    cdef Py_ssize_t count = layout.nbytes // STRETCH + 1, index, part
    cdef int64_t start, end, reached = 0
    cdef list pieces = []
    cdef int64_t *bounds = <int64_t *>calloc(2 * count, sizeof(int64_t))
    cdef int64_t *pair
    if bounds == NULL:
        raise MemoryError
    try:
        for index in range(spans.count):
            start = spans.items[index].local
            pair = bounds + 2 * (start // STRETCH)
            pair[0] = min(pair[0], start) if pair[1] else start
            pair[1] = max(pair[1], start + spans.items[index].length)
        for index in range(count):
            start, end = max(bounds[2 * index], reached), bounds[2 * index + 1]
            while start < end:
                part = part_at(layout, start)
                if pieces and pieces[-1][0] == part and start - reached <= SMALL_GAP:
                    start = pieces.pop()[1]
                reached = min(end, layout.parts[part + 1].start)
                pieces.append((part, start, reached))
                start = reached
            if index % LIGHT_STEP == LIGHT_STEP - 1:
                yield
    finally:
        free(bounds)
    return pieces
