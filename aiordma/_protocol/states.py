"""How a connection ends.

The side that closes says GOODBYE behind everything it sent, and the other answers FAREWELL. The
closer then knows that all was delivered, and drops the link. The other side waits for that, since
dropping it first could lose the FAREWELL.
"""

from enum import Enum, auto


class State(Enum):
    OPEN = auto()
    CLOSING = auto()  # this side said goodbye
    PEER_CLOSING = auto()  # the peer did, and perhaps this side too
    CLOSED = auto()
    BROKEN = auto()


class Event(Enum):
    CLOSE = auto()
    GOODBYE = auto()
    FAREWELL = auto()
    LOSS = auto()  # the link is gone, whatever the cause, or close_timeout has passed


# An event that is not listed leaves the state as it is.
TRANSITIONS = {
    (State.OPEN, Event.CLOSE): State.CLOSING,
    (State.OPEN, Event.GOODBYE): State.PEER_CLOSING,
    (State.OPEN, Event.LOSS): State.BROKEN,
    (State.CLOSING, Event.GOODBYE): State.PEER_CLOSING,
    (State.CLOSING, Event.FAREWELL): State.CLOSED,
    (State.CLOSING, Event.LOSS): State.BROKEN,
    (State.PEER_CLOSING, Event.FAREWELL): State.CLOSED,
    (State.PEER_CLOSING, Event.LOSS): State.CLOSED,
}
