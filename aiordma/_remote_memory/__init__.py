"""One-sided access to memory: grants on the side that owns it, and transfers on the other.

- `table.py`: exposing memory. `grants.py`: revoking a grant, and its tags.
- `tensor_writes.py`: telling autograd what the peer has written.
- `serving.py`, `answer.py`: serving the peer's writes and reads, where those are not direct.
- `transfers.py`: this side's reads and writes of the peer's memory. `pages.py`: their pages.
- `peer_grants.py`: what this side knows of the peer's grants.
- `framed.py`, `reads.py`: those writes and reads as frames, or over TCP's lanes.
  `write_frames.pyx`: cutting them into frames.
- `offers.py`: on TCP, a large message is read as a grant is.
"""
