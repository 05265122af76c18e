"""One-sided access to memory: grants on the side that owns it, and transfers on the other.

- `grants.py`: exposing memory, serving the peer's requests for it, and revoking a grant.
- `transfers.py`: this side's reads and writes of the peer's memory.
- `framed.py`: those reads and writes as frames, for when direct access is not possible.
"""
