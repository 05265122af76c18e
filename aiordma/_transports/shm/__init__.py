"""The shared-memory transport, for two processes on one host.

- `rendezvous.py`: making the link, during the handshake. `segment.py`: the file that it shares.
- `link.py`: the `Link`. Its frames go through `ring.pyx`, which also has the shared grant table.
- `direct.py`: remote reads and writes, as copies to and from memory that `mappings.py` has mapped.
- `attachment.py`: whether the peer's ordinary memory can be reached too. `copier.pyx` copies that,
  and `holds.py` keeps this side's alive.
- `keys.py`, `peer_memory.pyx`: how memory is named to the peer.
"""
