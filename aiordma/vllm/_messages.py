"""What the scheduler and its workers tell each other, and what prefill's workers tell decode's."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from .._lending import Address
from ._handover import Handover


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's `kv_connector_extra_config`."""

    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 30.0
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] = 0
    model: str | None = None


class LoanMetadata(msgspec.Struct):
    traits: dict[str, str]  # which must be the same on both servers
    weights: str
    prompt: str  # as in the handover
    blocks: list[int]
    first_pages: list[int]
    step: int


@dataclass
class Blocks:
    """Those of a request's blocks that hold a handover's prompt, from the `skipped`th on."""

    handover: Handover
    ids: list[int]
    skipped: int = 0


@dataclass
class Step:
    """The work of one step of the engine, by request id."""

    loans: dict[str, Blocks] = field(default_factory=dict)
    claims: dict[str, Handover] = field(default_factory=dict)
    comparisons: dict[str, Handover] = field(default_factory=dict)  # of weights, before a load
    loads: dict[str, Blocks | None] = field(default_factory=dict)  # None if nothing is needed


@dataclass
class Verdicts:
    """Of comparisons that have ended: for each worker, the request and whether it may load."""

    each: list[tuple[str, bool]]

    def aggregate(self, other: "Verdicts") -> "Verdicts":
        return Verdicts(self.each + other.each)


@dataclass
class Listening:
    address: Address
