"""Pipeline parallelism: stages that each pass their output straight to the next."""

from ._driver import Pipeline
from ._hop import StageError
from ._stage import Stage

__all__ = ["Pipeline", "Stage", "StageError"]

StageError.__module__ = __name__
