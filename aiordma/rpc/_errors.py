"""How a call can fail, beside `TimeoutError` and the errors of its connection."""

import aiordma


class RemoteError(aiordma.Error):
    """The worker could not give a reply. It goes on serving.

    Attributes:
        kind: The name of the exception, if the handler ran and raised. The worker logs that at
            level info. It is ``"UnknownMethod"`` if the worker lacks the method. It is
            ``"MessageError"`` if the request is not of the method's type, so the handler did not
            run, or if the handler ran and its reply cannot be encoded.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.kind}: {self.args[1]}"


class Unavailable(aiordma.Error):
    """The call did not run, so it is safe to make it again."""


class NoService(Unavailable, aiordma.ConnectError):
    """The peer runs another kind of service, or none. Callers catch it as either base."""
