from .._memory import Loan
from .._protocol.frames import Part

def write_frames(serial: int, local: Loan, ranges: list[tuple[int, int, int]]) -> list[Part]: ...
