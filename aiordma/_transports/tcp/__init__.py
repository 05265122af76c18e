"""The TCP transport. Frames use the handshake's socket, and bulk uses *lanes*: further sockets.

- `setup.py`: making the link, during the handshake. `door.py`: getting further sockets.
- `link.py`, `pipe.pyx`: the `Link`. `lookout.py`: noticing a dead host.
- `pace.py`: how fast one socket is, and so how much to give it.
- `spreader.py`, `jobs.py`: cutting bulk into chunks for the lanes. `landings.py`: the other end.
- `lanes.py`, `runs.pyx`: the lanes' I/O. `chunks.py`: what goes over the wire for them.
- `width.py`: how many lanes help. `opener.py`: getting that many.
"""
