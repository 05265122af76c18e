from collections.abc import Iterable, Sequence

from typing_extensions import Buffer

class Spans:
    total: int
    remaining: int
    def add(self, local: int, remote: int, length: int) -> int: ...
    def add_pages(
        self,
        pages: Iterable[Sequence[int]],
        size: int,
        local_bytes: int,
        base: int,
        remote_bytes: int,
    ) -> int: ...
    def rewind(self) -> None: ...
    def take(
        self, most_bytes: int, most_spans: int, longest: int = ...
    ) -> list[tuple[int, int, int]]: ...
    def copy(self, local: Buffer, remote: Buffer, write: bool, most_bytes: int) -> None: ...
