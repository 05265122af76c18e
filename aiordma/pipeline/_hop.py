"""What passes between the client or a stage, and the stage after it.

Items go down one queue, and the last stage's outputs come back up another, in the same order. An
RPC stream beside them says whether the stages have started and, later, why the outputs ended.
"""

from contextlib import AsyncExitStack
from typing import Annotated, Any, Self

import msgspec

import aiordma
from aiordma import rpc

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


class Hello(msgspec.Struct):
    stage: Annotated[int, msgspec.Meta(ge=1)]
    address: str


class Failure(msgspec.Struct):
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


# Its first item comes once the stage and all after it have started, however long that takes. The
# second follows the last output. None means that nothing has failed.
RUN: rpc.Stream[Hello, Failure | None] = rpc.Stream("aiordma.pipeline.run", Hello, Failure | None)
RUN._is_step = True


class _StageClient(rpc.Client):
    _kind = services.PIPELINE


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
        self._hello = hello

    async def greet(self, closing: AsyncExitStack) -> Failure | None:
        """Wait until it and all after it have started. The stream lasts until `closing` ends."""
        try:
            run = _StageClient(self.conn).stream(RUN, self._hello)
            self._reports = await closing.enter_async_context(run)
        except (rpc.Unavailable, aiordma.BrokenError) as error:
            return Failure.of(self._hello, aiordma.ConnectError(str(error)), lost=True)
        return await self.verdict()

    async def verdict(self) -> Failure | None:
        """None for a stage that has started, or that has passed on all that it was given."""
        try:
            return await anext(self._reports, None)
        except aiordma.ClosedError:
            raise
        except aiordma.Error as error:
            return Failure.of(self._hello, error, lost=True)
