"""Which weights this process's model has. The weight engine says, and the connector asks."""

import secrets

_updates: dict[str, str] = {}  # by model, since a draft model is updated apart


def description() -> str:
    """Two servers' KV caches mean the same only if this is equal."""
    return "; ".join(_updates[model] for model in sorted(_updates)) or "its checkpoint"


def update_began(model: str, version: int) -> None:
    _updates[model] = f"a part of version {version} ({secrets.token_hex(8)})"  # like no other


def update_succeeded(model: str, version: int, digest: str) -> None:
    _updates[model] = f"version {version} ({digest})"
