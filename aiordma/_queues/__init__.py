"""Message queues: encoding items, sending them within credit, and receiving them in order.

- `queue.py`: the public `Queue`. `table.py`: a connection's queues, by name and id.
- `sender.pyx`: messages that must wait. `large_message.pxi`: cutting a large one into pieces.
  `spares.pxi`: beginning the next large ones ahead.
- `receiver.pyx`: messages that have arrived, or are arriving.
- `batches.py`: encoding for `send_many`.
- `codec.py`, `arrays.py`: items as bytes. `snapshot.py`: copying what the program could change.
"""
