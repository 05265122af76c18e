"""Connections: making them, accepting them, and handing each frame to the part that owns it."""
