"""RDMA devices and the two bindings that reach them. No event loop, no policy."""
