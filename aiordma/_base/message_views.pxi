# Part of raw.pyx: checking a memoryview that msgspec is about to copy, which it does with no hook.


def check_views(thing):
    """Raise ValueError unless the memoryview can be read as it is."""
    try:
        view = PyMemoryView_FromObject(thing)  # raises if it has been released
        refuse_pointers(view)
        _anchor(view, PyMemoryView_GET_BUFFER(view), False)
        if not PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(view), b"C"):
            raise UnusableMemoryError("the memoryview is not contiguous; send bytes(view)")
    finally:
        view = None  # or a traceback would keep the memory from being closed
