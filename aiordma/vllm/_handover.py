"""What a prefill server tells a decode server in `kv_transfer_params`.

A client can read and change those, or make them up. So prefill signs them with the secret, and
decode dials nobody until it has checked that.
"""

import hashlib
import hmac
from typing import Annotated, Any

import msgspec

import aiordma

from .._base.secret import secret_of
from .._lending import Address


class Handover(msgspec.Struct):
    ranks: Annotated[list[Address], msgspec.Meta(min_length=1, max_length=1024)]
    ticket: Annotated[str, msgspec.Meta(max_length=64)]
    lease: Annotated[float, msgspec.Meta(gt=0, le=86_400)]
    tokens: Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]
    prompt: str  # the `Signer.digest` of those tokens
    is_updatable: bool  # whether the server's weights can change
    signature: str = ""


class Signer:
    def __init__(self, config: aiordma.Config) -> None:
        self._secret = secret = secret_of(config)
        # Slow to derive, since a client could test its guesses of the secret on a signature.
        self._key = hashlib.pbkdf2_hmac("sha256", secret.value or b"", b"aiordma.vllm", 100_000)

    def sign(self, handover: Handover) -> Any:
        """The handover as JSON values."""
        signed = msgspec.structs.replace(handover, signature=self._signature(handover))
        return msgspec.to_builtins(signed)

    def verify(self, signed: object) -> Handover:
        """The inverse of `sign`. Raises `ValueError`, with the reason, for anything else."""
        try:
            handover = msgspec.convert(signed, Handover)
            given, expected = handover.signature.encode(), self._signature(handover).encode()
        except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
            raise ValueError(f"they are not from an AiordmaConnector: {error}") from None
        if not hmac.compare_digest(given, expected):
            raise ValueError(
                "they were altered, or the prefill server has another secret; "
                f"this side's is {self._secret.origin}; {self._secret.remedy()}"
            )
        return handover

    def digest(self, request: Any, tokens: int) -> str:
        """Of all that vLLM's own block hashes cover in the first `tokens`, but for embeddings."""
        lora = request.lora_request
        media = [
            (feature.identifier, feature.mm_position.offset)
            for feature in request.mm_features
            if feature.mm_position.offset < tokens
        ]
        about = request.cache_salt or None, lora and (lora.lora_name, lora.lora_path), media
        return self._mac("prompt", ascii(about), request.prompt_token_ids[:tokens])

    def _signature(self, handover: Handover) -> str:
        return self._mac("handover", msgspec.structs.replace(handover, signature=""))

    def _mac(self, *values: object) -> str:
        return hmac.digest(self._key, msgspec.msgpack.encode(values), "sha256").hex()
