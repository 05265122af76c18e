"""Checking a timeout that the program gives."""

import math
import numbers


def checked_timeout(seconds: float | None, name: str = "timeout") -> float | None:
    """As a float, or None for no limit. numpy's numbers will do too."""
    if seconds is None:
        return None
    if not isinstance(seconds, (int, float, numbers.Real)) or math.isnan(seconds):
        raise TypeError(f"{name} is a number of seconds or None, not {seconds!r}")
    return None if seconds == math.inf else float(seconds)
