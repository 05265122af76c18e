"""The transports: shm, verbs and TCP. Each gives a `Link`, so all above them is written once.

- `link.py`, `direct.py`: the interfaces, for frames and for one-sided reads and writes.
- `shm/`, `verbs/`, `tcp/`: the transports. Each has an `open_link`, which the handshake tries.
- `stream_link.py`: the fallback after `upgrade`, which sends frames on the program's own stream.
- `handshake.py`, `stream.py`, `sockets.py`: the handshake's records, and the socket under them.
"""
