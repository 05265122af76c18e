"""The wire protocol, free of sockets and event loops. docs/wire-format.md describes it.

- `handshake.py`: the records that make a connection. `states.py`: how it ends.
- `frames.py`: the frames in between. `descriptor.py`: `RemoteBuffer`, and its text form.
- `flow.pyx`: the compiled work for each message, in `sending.pxi`, `receiving.pxi` and
  `parser.pxi`.
"""
