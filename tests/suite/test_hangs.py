"""A test that hangs fails alone, with its stack, and the run goes on."""

import re

import pytest

from ..support.helpers import until
from ..support.programs import ROOT, run

TESTS = """
import ctypes, threading, time
import anyio, pytest

@pytest.fixture
async def tidy(tmp_path):
    yield
    await anyio.sleep(0)
    print("tidied up")

async def stuck_in_a_loop():
    await anyio.sleep_forever()

def stuck_in_python():
    threading.Event().wait()

def stuck_in_c():
    library, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # it keeps the GIL
    library.pthread_mutex_lock(lock)
    library.pthread_mutex_lock(lock)

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_coroutine(tidy):
    await stuck_in_a_loop()

def test_function():
    stuck_in_python()

def test_compiled():
    stuck_in_c()

class SlowToShow(Exception):
    def __str__(self, once=[4]):
        time.sleep(once.pop() if once else 0)
        return "its report outlasts the timeout"

def test_failure():
    raise SlowToShow

def test_after_them_all():
    pass
"""


def test_each_kind_of_hang_fails_alone_with_its_stack(tmp_path):
    (file := tmp_path / "test_stuck.py").write_text(TESTS)
    options = "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "-n1", "--timeout=0.2"
    result = run("-m", "pytest", *options, "--tb=short", file, status=1)
    assert "5 failed, 1 passed in" in result.stdout, result.stdout
    assert result.stdout.count("tidied up") == 2
    stuck = re.findall(r"(?m) in (stuck_in_\w+)$", result.stdout + result.stderr)
    assert sorted(stuck) == ["stuck_in_a_loop"] * 2 + ["stuck_in_c", "stuck_in_python"]


@pytest.mark.anyio
async def test_until_gives_up():
    with pytest.raises(AssertionError, match="still false"):
        await until(lambda: False, seconds=0.01)
