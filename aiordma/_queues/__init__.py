"""Message queues: encoding items, sending them within credit, and receiving them in order.

- `queue.py`: the public `Queue`. `table.py`: a connection's queues, by name and id.
- `sender.py`: messages that must wait. `receiver.py`: calls that wait for one.
- `outgoing.py`, `incoming.py`: the two ends of a large message. `reference.py`, `fetch.py`: those
  of its parts that the receiver reads directly. `assembler.py`: the memory that it arrives in.
- `into_call.py`, `into.py`, `placement.py`: receiving into the program's own memory.
- `batches.py`: encoding for `send_many`.
- `codec.py`: a queue's type. `encoder.py`, `decoder.py`, `arrays.py`: items as bytes, and back.
- `snapshot.py`: copying what the program could change.
"""
