from libc.stdint cimport int64_t

from aiordma._base.rules cimport Rule


cpdef bint is_plain(item, Rule rule, int64_t limit) except -1
