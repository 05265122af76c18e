cdef extern from "helpers.h" nogil:
    ctypedef void (*shared_work)(void *job, int is_helper) noexcept nogil
    int book_helpers(int wanted)
    void release_helpers()
    void work_with_helpers(int count, shared_work work, void *job, bint more_follows)
    void forget_helpers()
