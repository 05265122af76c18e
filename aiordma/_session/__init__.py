"""What the queues and transfers of one connection share.

- `session.py`: the connection's state, and how it ends.
- `outbox.py`: frames that wait for room on the link. `requests.py`: those that await a reply.
- `shares.py`: the bound on what all the clients of a listener have unread.
- `mover.py`: choosing how bulk data moves: directly, in frames, or staged from a GPU.
- `filling.py`: where the frames of a write or a large message go in the program's memory.
"""
