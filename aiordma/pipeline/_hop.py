"""What passes between the client or a stage, and the stage after it.

Items go down one queue, and the last stage's outputs come back up another, in the same order. A
third carries the greeting and, after the last output, why there are no more.
"""

from contextlib import suppress
from typing import Annotated, Any, Self

import anyio
import msgspec

import aiordma

from .._base import services
from .._base.log import printable
from .._connection import addons


class StageError(aiordma.Error):
    """A stage raised, or was lost. Its state is then in doubt, so the pipeline has ended.

    Attributes:
        stage: Its place in the pipeline, from 1.
        address: As the one before it dialled it.
        kind: The name of its exception. If it was lost, this is a `BrokenError` too.
    """

    def __init__(self, stage: int, address: str, kind: str, text: str) -> None:
        Exception.__init__(self, stage, address, kind, text)
        self.stage, self.address, self.kind = stage, address, kind

    def __str__(self) -> str:
        return printable("stage {} at {} failed: {}: {}".format(*self.args))


class StageLost(StageError, aiordma.BrokenError):
    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls)  # or OSError would take the arguments for an errno and a file


class Hello(msgspec.Struct, tag=0):
    stage: Annotated[int, msgspec.Meta(ge=1)]
    address: str


class Ready(msgspec.Struct, tag=1):
    """No failure so far. A stage says it when greeted, when it has started, and at a clean end."""


class Failure(msgspec.Struct, tag=2):
    stage: int
    address: str
    kind: str
    text: str
    lost: bool

    @classmethod
    def of(cls, stage: Hello, error: BaseException, *, lost: bool = False) -> "Failure":
        return cls(stage.stage, stage.address, type(error).__name__, printable(str(error)), lost)

    def error(self) -> StageError:
        kind = StageLost if self.lost else StageError
        return kind(self.stage, self.address, self.kind, self.text)


def control_queue(conn: aiordma.Connection) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.pipeline.control", Hello | Ready | Failure)


def items_queue(conn: aiordma.Connection, kind: Any) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.pipeline.items", kind)


def outputs_queue(conn: aiordma.Connection, kind: Any) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.pipeline.outputs", kind)


class Downstream:
    """The next stage, as the client or the stage before it sees it."""

    def __init__(self, conn: aiordma.Connection, hello: Hello, output: Any) -> None:
        self.conn = conn
        self.driver = addons.driver_of(conn)
        self.items = items_queue(conn, Any)
        self.outputs = outputs_queue(conn, output)
        self._control = control_queue(conn)
        self._hello = hello

    async def greet(self) -> Failure | None:
        """It answers twice: at once, and when it and all after it have started, however long."""
        if reason := addons.wrong_service(self.conn, services.PIPELINE):
            return Failure.of(self._hello, aiordma.ConnectError(reason), lost=True)
        with suppress(aiordma.BrokenError):
            await self._control.send(self._hello)
        with anyio.CancelScope() as scope:

            async def give_up() -> None:
                await addons.until_given_up(self.conn, services.PIPELINE)
                if self.conn.is_connected and not addons.unread_messages(self._control):
                    scope.cancel()

            stop = self.driver.spawn(give_up)
            try:
                failure = await self.verdict()
            finally:
                stop()
        if scope.cancelled_caught:
            silence = aiordma.ConnectError("no answer within connect_timeout; is it a Stage?")
            return Failure.of(self._hello, silence, lost=True)
        return failure or await self.verdict()

    async def verdict(self) -> Failure | None:
        """None for a `Ready`, or for a stage that has passed on all that it was given."""
        try:
            answer = await self._control.recv()
        except aiordma.ClosedError:
            raise
        except aiordma.Error as error:
            return Failure.of(self._hello, error, lost=True)
        return answer if isinstance(answer, Failure) else None
