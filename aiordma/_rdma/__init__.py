"""RDMA devices, and the two bindings that reach them. Nothing here uses an event loop.

- `binding.py`: one interface to libibverbs. `via_ibverbs.pyx` is our own implementation of it, on
  the struct layouts in `abi.h`, and `via_pyverbs.py` is the other.
- `device.py`: open devices, shared within the process. `regions.py`: pinning memory on one.
- `sysfs.py`: what the kernel says of devices and ports. `listing.py`: the public `devices`.
- `default_devices.py`: where to pin before any connection exists.
- `selection.py`: which cards the settings allow. `forks.py`: pinned memory beside a fork.

A connection's card is chosen in `_transports/verbs/setup.py`.
"""
