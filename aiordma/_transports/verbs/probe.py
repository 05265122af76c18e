"""The test write that proves a path. It is longer than one MTU, so that a wrong MTU fails too."""

from ..._loop import Flag, nothing
from ..._rdma.binding import Route
from ..handshake import Handshake
from .channel import FrameChannel


def patience(handshake: Handshake, failures: int) -> float:
    """Seconds to wait for a test. Less after each failure, which leaves time to fall back."""
    return min(handshake.config.connect_timeout, 60) / 5 * 0.7**failures


class Probe:
    """Sends this side's test write at once, and takes the peer's. Both ends must be connected."""

    def __init__(self, handshake: Handshake, channel: FrameChannel, route: Route) -> None:
        self._channel = channel
        self._bytes = handshake.keys.token("verbs") * (route.mtu // 16 + 1)
        self._outcome: list[object] = []
        self._done = Flag(handshake.driver)
        channel.pipe.try_send(self._bytes)
        channel.pipe.start(self._record, nothing, self._record)

    def _record(self, result: memoryview | Exception) -> None:
        self._outcome.append(result if isinstance(result, Exception) else bytes(result))
        self._done.set()

    async def wait(self) -> bool:
        """Whether the peer's write arrived intact."""
        await self._done.wait()
        return self._outcome == [self._bytes]

    def finish(self) -> str:
        """Why it failed, if it did. What arrives from now on is kept for the connection."""
        self._channel.queue_pair.poll()
        self._channel.pipe.hold()
        if not self._outcome:
            return (
                "a test write did not arrive in time; check the route, the MTU and that UDP port "
                "4791 is open"
            )
        if self._outcome == [self._bytes]:
            return ""
        failure = self._outcome[-1]
        return str(failure) if isinstance(failure, Exception) else "bytes changed"
