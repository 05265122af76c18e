from typing import Any

from typing_extensions import Buffer

class Memory:
    _address: int
    _nbytes: int
    _readonly: bool
    _exports: int
    _owner: object
    _gpu: Any
    def __init__(
        self, address: int, nbytes: int, owner: object, readonly: bool = False
    ) -> None: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def map_memory(nbytes: int, fd: int = -1) -> Memory: ...
def address_of(contiguous: Buffer) -> int: ...
def blank_bytes(nbytes: int) -> tuple[bytes, memoryview]: ...
