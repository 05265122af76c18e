"""Storage options: checking them, and keeping a secret out of all that fsspec shows of them."""

import difflib
import hmac
import os
from collections.abc import Mapping
from typing import Any

import msgspec
from fsspec.asyn import AsyncFileSystem
from fsspec.config import apply_config

import aiordma

from .._base.config import config_or_default

_OURS = "config", "host", "port", "secret", "block_size"
_FSSPECS = (
    "asynchronous", "auto_mkdir", "batch_size", "cache_options", "cache_type",
    "listings_expiry_time", "loop", "max_paths", "skip_instance_cache", "use_listings_cache",
)  # fmt: skip
_DIGEST_KEY = os.urandom(16)

CHAINED = (
    "fsspec cuts a URL at each '::'. Write an IPv6 address in full, as in "
    "aiordma://[0:0:0:0:0:0:0:1]:7471/key, or give it as the storage option host. "
    "For a key with '::' in it, use the calls of fsspec.filesystem('aiordma')"
)


class Secret:
    """fsspec shares an instance among options with the same `repr`, so this one's has a digest.

    The digest's key is random, so no guess can be tried against it, or against fsspec's token.
    """

    def __init__(self, value: str | bytes) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<hidden {hmac.digest(_DIGEST_KEY, repr(self.value).encode(), 'sha256')[:8].hex()}>"


class CheckingOptions(type(AsyncFileSystem)):  # type: ignore[misc]
    """A metaclass, since fsspec's own hashes the options and keeps them before `__init__` runs."""

    def __call__(cls, config: Any = None, **options: Any) -> Any:
        options = apply_config(cls, options if config is None else options | {"config": config})
        for name in options.keys() - {*_OURS, *_FSSPECS}:
            _refuse(name, options)
        if isinstance(config := options.get("config"), Mapping):
            verbs = aiordma.VerbsConfig(**config.get("verbs", {}))
            config = options["config"] = aiordma.Config(**{**config, "verbs": verbs})
        if (secret := options.get("secret")) is None and config is not None:
            secret = config_or_default(config).secret
        if secret is not None and not isinstance(secret, Secret):
            options["secret"] = Secret(secret)
        return super().__call__(**options)


def _refuse(name: str, options: dict[str, Any]) -> None:
    if "target_protocol" in options:
        raise ValueError(CHAINED)
    nearest = difflib.get_close_matches(name, (*_OURS, *_FSSPECS), 1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"its own are {', '.join(_OURS)}"
    raise TypeError(f"aiordma has no storage option {name!r}; {hint}")


def config_with(config: aiordma.Config | None, secret: Any) -> aiordma.Config | None:
    """`secret` is the option as `CheckingOptions` left it."""
    if secret is None:
        return config
    fields: dict[str, Any] = {"secret": secret.value, "insecure": False}
    return aiordma.Config(**({} if config is None else msgspec.structs.asdict(config)) | fields)


def without_secret(options: dict[str, Any]) -> dict[str, Any]:
    """The options as JSON can hold them."""
    plain = {name: value for name, value in options.items() if name != "secret"}
    if (config := plain.get("config")) is not None:
        plain["config"] = msgspec.to_builtins(config)
        del plain["config"]["secret"]
    return plain
