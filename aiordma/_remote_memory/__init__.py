"""One-sided access to memory: grants on the side that owns it, and transfers on the other.

- `table.py`: exposing memory. `grants.py`: revoking a grant, and its tags.
- `tensor_writes.py`: telling autograd what the peer has written.
- `serving.py`: answering the peer's reads and writes, when they come as frames.
- `transfers.pyx`: this side's reads and writes of the peer's memory. `pages.py`: their pages.
- `peer_grants.pxi`: what this side knows of the peer's grants.
- `framed.py`: those reads and writes as frames, for when direct access is not possible.
"""
