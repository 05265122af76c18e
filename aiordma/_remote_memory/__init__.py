"""One-sided access to memory: grants on the side that owns it, and transfers on the other."""
