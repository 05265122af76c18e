"""The verbs transport, which uses an RDMA card.

- `setup.py` chooses the card, by testing the paths that `path.py` ranks. One that works is a
  `Rail`, in `rail.py`.
- `link.py`: the `Link`. Its frames use one queue pair, which `channel.py` makes.
  `deep_rings.py` gives them more room while they need it, and `failover.py` moves them to another
  rail when theirs fails.
- `direct.py`: remote reads and writes, by the card's keys in `keys.py`. They are posted on the
  queue pairs of `lanes.py`. `responder.py` holds the other ends of the peer's.
  `tally.py` tells the peer how much has moved.
- `engine.pyx`: all polling. `pipe.pyx` posts the frames, and `scheduler.pyx` the transfers.
  `waitable.py`: waiting for a transfer, and stopping it.
- `queue_pair.py`, `completions.py`: making queue pairs, on a completion queue that they share.
  `events.py`: a device's faults.
"""
