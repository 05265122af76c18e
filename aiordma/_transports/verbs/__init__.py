"""The verbs transport, which uses an RDMA card.

- `setup.py` chooses the card, by testing the paths that `path.py` ranks. One that works is a
  `Rail`, in `rail.py`.
- `link.py`: the `Link`. Its frames use one queue pair, which `channel.py` makes and `pipe.pyx`
  drives.
- `direct.py`: remote reads and writes. Each is a `transfer.py` object, posted on the queue pairs of
  `lanes.py`. `responder.py` holds the other ends of the peer's.
- `completions.py`: waiting for the card on the event loop.
"""
