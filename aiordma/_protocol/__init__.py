"""The wire protocol, free of sockets and event loops. docs/wire-format.md describes it.

- `handshake.py`: the records that make a connection. `states.py`: how it ends.
- `frames.py`: the frames in between. `descriptor.py`: `RemoteBuffer`, and its text form.
- `framing.pyx`: writing the frames of small messages, and parsing all frames.
- `outflow.py`, `inflow.py`: the work for each message on a queue, and that queue's credit.
  `credit.py`: the credit that a connection's queues have in common.
"""
