"""Connections: making them, accepting them, and handing each frame to the part that owns it.

- `connect.py`, `listener.py`, `server.py`: `connect` and `upgrade`, `listen`, and `serve`.
- `negotiate.py`: the handshake that they share, which chooses the transport.
- `descriptors.py`: keeping a listener from running out of file descriptors.
- `connection.py`: the public `Connection`. `router.py`: where its incoming frames go.
- `keeping.py`: dialling again, and sharing a connection, for the add-ons.
- `statistics.py`: totals for the process. `addons.py`: what add-ons may use beyond the public API.
"""
