"""What the scheduler tells its workers, and what a prefill server tells a decode server."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from .._lending import Address


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's `kv_connector_extra_config`."""

    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 30.0
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] = 0
    model: str | None = None


class Handover(msgspec.Struct):
    """In `kv_transfer_params`, which a proxy takes from prefill to decode. Clients can forge it."""

    ranks: Annotated[list[Address], msgspec.Meta(min_length=1, max_length=1024)]
    ticket: Annotated[str, msgspec.Meta(max_length=64)]
    tokens: Annotated[int, msgspec.Meta(gt=0)]
    lease: Annotated[float, msgspec.Meta(gt=0, le=86_400)]


class Detail(msgspec.Struct):
    """What comes with a loan of the cache."""

    traits: dict[str, str]  # which must be the same on both servers
    prompt: bytes  # a digest
    blocks: list[int]
    first_pages: list[int]
    steps: list[int]


@dataclass
class Blocks:
    """Those of a request's blocks that hold its prompt, from the `skipped`th on."""

    ids: list[int]
    prompt: bytes
    skipped: int = 0


@dataclass
class Step(base.KVConnectorMetadata):
    """The work of one step of the engine, by request id."""

    loans: dict[str, tuple[str, Blocks]] = field(default_factory=dict)
    claims: dict[str, Handover] = field(default_factory=dict)
    loads: dict[str, Blocks | None] = field(default_factory=dict)  # None if nothing is needed


@dataclass
class Listening(base.KVConnectorHandshakeMetadata):
    address: dict[str, Any]
