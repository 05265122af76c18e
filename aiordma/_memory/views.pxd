cdef _checked_tensor(tensor, write, in_place)
