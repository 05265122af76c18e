"""Getting a model's weights from a trainer to any number of replicas.

- `_publisher.py`, `_subscriber.py`: the two ends. `_wire.py`: what passes between them.
- `_snapshots.py`: the publisher's copies. `_chain.py`: who reads from whom.
- `_link.py`: a subscriber's connection to one publisher. `_versions.py`: choosing what to read.
- `_plan.py`: which bytes it needs from each. `_download.py`: reading them. `_relay.py`: passing
  them on.
- `_shards.py`: tensors, arrays and DTensors alike. `_boxes.py`: the geometry of their parts.
"""

from ._plan import MismatchError
from ._publisher import Publisher, Replica
from ._subscriber import Subscriber

__all__ = ["MismatchError", "Publisher", "Replica", "Subscriber"]

MismatchError.__module__ = __name__
