from .._memory import Loan
from .._protocol.frames import Part

def write_frames(
    serial: int, local: Loan, ranges: list[tuple[int, int, int]], may_scatter: bool
) -> list[Part]: ...
def read_frames(
    request: int, local: Loan, ranges: list[tuple[int, int, int]]
) -> tuple[Part, ...]: ...
def scattered_views(loan: Loan, table: bytes, nbytes: int) -> list[memoryview] | None: ...
