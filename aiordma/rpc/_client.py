"""`Client`: calls and streams on one connection."""

import anyio

import aiordma

from .._base import services
from .._base.timeouts import checked_timeout
from ._caller import Caller
from ._method import Method, Reply, Request, Stream, check_method
from ._streams import Attempt, Items


class Client:
    """Makes calls on a connection whose peer runs a `Service`. It needs no closing.

    All the clients of one connection share its limit on calls in flight.
    """

    _kind = services.RPC  # as in `Service`

    def __init__(self, conn: aiordma.Connection) -> None:
        self._caller = Caller.of(conn, self._kind)

    async def call(
        self, method: Method[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Reply:
        """Run `method` on the worker. Cancelling it, or `timeout` seconds, cancels the handler too.

        If the peer has not yet started its service, the call waits for that until `timeout` or, if
        it has none, for `connect_timeout`. That time starts over if the peer's loop was blocked.

        Raises:
            RemoteError: the worker could not give a reply. Its `kind` says whether the call ran.
            Unavailable: the call did not run. The worker is shutting down or gone, it has reached
                `max_calls`, or streams and your own queues leave no queue free. If the peer runs
                another kind of service, or starts none, this is a `ConnectError` too.
            TimeoutError: the call may have run.
            BrokenError: the connection failed, and the call may have run.
            ClosedError: this side closed the connection or the pool, and the call may have run.
            MessageError: the request cannot be encoded, so the call did not run. Or it ran, and the
                reply is not of its type.
        """
        try:  # as `public_call` does, without the cost of another coroutine
            if type(method) is not Method or timeout is not None:
                check_method(method, Method)
                timeout = checked_timeout(timeout)
            reply: Reply = await self._caller.call(method, request, timeout, None)
            return reply
        except BaseException as error:
            del request
            await self._caller.driver.call_failed(error)
            raise

    def stream(
        self, method: Stream[Request, Reply], request: Request, *, timeout: float | None = None
    ) -> Items[Reply]:
        """Run `method` on the worker, for `async with` and then `async for`.

        Leaving the block cancels the handler, and so does `timeout`, which covers all the items.
        Entering or iterating raises as `call` does, after the items that came before the error.
        """
        check_method(method, Stream)
        timeout = checked_timeout(timeout)

        async def start(failure: Exception | None) -> Attempt:
            if failure is not None:
                raise failure
            deadline = None if timeout is None else anyio.current_time() + timeout
            await (attempt := Attempt(self._caller, method)).start(request, timeout, None, deadline)
            return attempt

        return Items(start)
