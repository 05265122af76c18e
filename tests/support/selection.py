"""Which of a test's cases run. A test has one for each transport, loop and parameter of its own.

A test gets just enough cases to meet each transport and each loop once, and its neighbours get the
other pairs. Real verbs are slow where they are emulated, so there a test gets one loop, and of the
add-ons' tests only those marked `sample` run. Which cases are chosen follows from the test's name,
and so is the same in each run.
"""

import itertools
import zlib
from collections import defaultdict
from pathlib import Path

TESTS = Path(__file__).parents[1]
CORE = {
    "base",
    "connection",
    "memory",
    "promises",
    "protocol",
    "queues",
    "remote_memory",
    "transports",
}
AXES = "transport", "anyio_backend"
ADD_ONS_SHARE = 1


def thinned(items, *, on_verbs):
    for turn, cases in _tests(items):
        if not on_verbs:
            yield from _meeting_each_once(cases, turn)
        elif _folder(cases[0].path) in CORE or cases[0].get_closest_marker("sample"):
            yield cases[turn % len(cases)]


def has_nothing_for(share, path):
    """Whether that machine can leave a file unread, since collecting is slow when emulated."""
    if not path.match("test_*.py") or _folder(path) in CORE:
        return False
    return share != ADD_ONS_SHARE or "mark.sample" not in path.read_text()


def share_of(items, share):
    """For one of two machines, each with a binding of its own."""
    for turn, cases in _tests(items):
        test = cases[0]
        folder = _folder(test.path)
        depends_on_the_binding = folder == "transports" or (folder in CORE and "fork" in test.name)
        if depends_on_the_binding or _owner(test, turn) == share:
            yield from cases


def _owner(test, turn):
    """Only one machine imports torch, which takes about as long as the add-ons do."""
    if _folder(test.path) not in CORE:
        return ADD_ONS_SHARE
    return 1 - ADD_ONS_SHARE if "tensors" in test.name else turn // 3 % 2


def _tests(items):
    """A fixed number for each test, and its cases. A parameter of its own makes another test."""
    functions = defaultdict(lambda: defaultdict(list))
    for item in items:
        own = tuple(id(value) for name, value in _parameters(item).items() if name not in AXES)
        functions[item.nodeid.partition("[")[0]][own].append(item)
    for name, tests in functions.items():
        yield from zip(itertools.count(zlib.crc32(name.encode())), tests.values())


def _meeting_each_once(cases, turn):
    by_axes = {tuple(str(_parameters(case).get(axis)) for axis in AXES): case for case in cases}
    transports, loops = (list(dict.fromkeys(axis)) for axis in zip(*by_axes, strict=True))
    if len(transports) * len(loops) != len(cases):  # some were named on the command line
        return cases
    return [
        by_axes[transports[step % len(transports)], loops[(step + turn) % len(loops)]]
        for step in range(max(len(transports), len(loops)))
    ]


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _folder(path):
    return path.relative_to(TESTS).parts[0]
