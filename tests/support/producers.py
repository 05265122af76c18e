"""An array of some other library, which offers its memory through DLPack and nothing else."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as pointer

CPU, CUDA, PAGE_LOCKED, ROCM = 1, 2, 3, 10
READ_ONLY, COPIED = 1, 2

_Deleter = ctypes.PYFUNCTYPE(None, pointer)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, c_char_p, pointer)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Layout(ctypes.Structure):
    _fields_ = (
        ("data", pointer),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("layout", _Layout), ("context", pointer), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", pointer),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("layout", _Layout),
    )


def contents_of(legacy_capsule):
    return _Legacy.from_address(_capsule_pointer(legacy_capsule, b"dltensor"))


def int64s(*values):
    return (c_int64 * len(values))(*values)


_exported = {}  # by address, what a consumer may still use


@_Deleter
def _delete(address):
    producer, _ = _exported.pop(address)
    producer.deleted += 1


class Producer:
    """Offers a numpy array's memory. `layout` overrides fields of the capsule.

    A `version` of None stands for a library from before DLPack 1.0.
    """

    def __init__(self, array, *, version=(1, 1), device=(CPU, 0), flags=0, **layout):
        self.array, self.version, self.device, self.layout = array, version, device, layout
        self.flags = flags | (0 if array.flags.writeable else READ_ONLY)
        self.requests, self.deleted = [], 0

    def __bytes__(self):
        return self.array.tobytes()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **request):
        if self.version is None and request.keys() - {"stream"}:
            raise TypeError("__dlpack__() got an unexpected keyword argument")
        self.requests.append(request)
        array = self.array
        strides = int64s(*(stride // array.itemsize for stride in array.strides))
        layout = _Layout(array.ctypes.data, *self.device, array.ndim, 1, 8 * array.itemsize, 1)
        for field, value in (
            {"shape": int64s(*array.shape), "strides": strides} | self.layout
        ).items():
            setattr(layout, field, value)
        if self.version is None:
            name, managed = b"dltensor", _Legacy(layout, None, _delete)
        else:
            name = b"dltensor_versioned"
            managed = _Versioned(*self.version, None, _delete, self.flags, layout)
        _exported[ctypes.addressof(managed)] = self, (managed, layout)
        return _new_capsule(ctypes.addressof(managed), name, None)
