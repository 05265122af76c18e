"""Getting a model's weights from a trainer to any number of replicas.

For a whole program, see docs/how-to/update-weights.md. For the rules, see
docs/explanation/weights.md.

- `_publisher.py`, `_subscriber.py`, `_parts.py`: the two ends. `_wire.py`: their calls.
- `_snapshots.py`: the publisher's copies. `_followers.py`: its view of the subscribers.
  `_chain.py`: who reads from whom.
- `_link.py`: a subscriber's connection to one publisher. `_publishers.py`: all of those together.
  `_versions.py`: choosing what to read. `_patience.py`: how long to wait for it.
- `_catalog.py`: what a version holds. `_plan.py`: which bytes a subscriber needs from each rank.
  `_agreement.py`: checking that copies are equal.
- `_download.py`: reading the bytes. `_relay.py`: passing them on.
- `_states.py`: dicts and modules alike. `_shards.py`: tensors, arrays and DTensors alike.
  `_boxes.py`: the geometry of their parts. `_hook_copies.py`: dicts that miss a module's memory.
"""

from ._catalog import MismatchError
from ._publisher import Publisher, Replica
from ._subscriber import Subscriber

__all__ = ["MismatchError", "Publisher", "Replica", "Subscriber"]

MismatchError.__module__ = __name__
