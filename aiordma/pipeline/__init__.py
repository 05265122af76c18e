"""Pipeline parallelism: stages that each pass their output straight to the next.

For a whole program, see docs/how-to/pipeline.md. For the rules, see docs/explanation/pipelines.md.

- `_client.py`: `Pipeline`, which feeds the first stage. `_stage.py`: `Stage`, which runs one.
- `_hop.py`: the queues and messages between one and the next.
"""

from ._client import Pipeline
from ._hop import StageError
from ._stage import Stage

__all__ = ["Pipeline", "Stage", "StageError"]

StageError.__module__ = __name__
