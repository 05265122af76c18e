from contextlib import ExitStack

import pytest

from aiordma import sync


@pytest.fixture
def ends(configure):
    """Two blocking connections to each other."""
    with ExitStack() as stack:
        with sync.listen(port=0, config=configure()) as listener:
            near = sync.connect("127.0.0.1", listener.port, config=configure())
            stack.callback(near.abort)
            stack.callback((far := listener.accept()).abort)
        yield near, far
