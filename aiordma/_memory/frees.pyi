from typing import Any

from .._base.raw import Anchor

def notes_on(anchor: Anchor, /) -> dict[Any, Any] | None: ...
