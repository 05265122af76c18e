from libc.stdint cimport uint64_t

cpdef bytes header_of(Py_ssize_t size, int encoding, uint64_t id)
cpdef bytes frame_of(bytes message, int encoding, uint64_t id)
cpdef bytes frames_of(
    list messages, Py_ssize_t start, Py_ssize_t end, Py_ssize_t total, int encoding, uint64_t id
)
cpdef int finish_frame(bytearray frame, int encoding, uint64_t id) except -1
cpdef bytes payload_of(bytearray frame)
