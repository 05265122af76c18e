"""Running fewer cases leaves out no test, no transport and no loop."""

import itertools
from types import SimpleNamespace

import pytest

from ..support import selection

TRANSPORTS, LOOPS = ["shm", "tcp", "strict"], ["asyncio", "uvloop", "trio"]


def cases(folder, name, transports=TRANSPORTS, sizes=(1,), marks=()):
    return [
        SimpleNamespace(
            name=f"{name}[{transport}-{loop}-{size}]",
            nodeid=f"{folder}/test_it.py::{name}[{transport}-{loop}-{size}]",
            path=selection.TESTS / folder / "test_it.py",
            get_closest_marker=marks.__contains__,
            callspec=SimpleNamespace(
                params={"transport": transport, "anyio_backend": loop, "size": size}
            ),
        )
        for transport, loop, size in itertools.product(transports, LOOPS, sizes)
    ]


def values(items, name):
    return {item.callspec.params[name] for item in items}


@pytest.mark.parametrize("transports", [TRANSPORTS[:1], TRANSPORTS[:2], TRANSPORTS])
def test_a_test_meets_each_transport_and_loop_with_each_parameter(transports):
    kept = list(selection.thinned(cases("rpc", "test", transports, (1, 2)), on_verbs=False))
    for size in (1, 2):
        some = [item for item in kept if item.callspec.params["size"] == size]
        assert len(some) == 3
        assert (values(some, "transport"), values(some, "anyio_backend")) == (
            set(transports),
            set(LOOPS),
        )


def test_neighbouring_tests_meet_every_pair():
    items = [item for number in range(10) for item in cases("queues", f"test_{number}")]
    kept = selection.thinned(items, on_verbs=False)
    assert len({item.name.partition("[")[2] for item in kept}) == 9


def test_two_machines_run_every_test_once_and_both_run_what_depends_on_the_binding():
    items = [item for number in range(30) for item in cases("queues", f"test_{number}", ["verbs"])]
    items += cases("transports", "test_pinning", ["verbs"])
    kept = list(selection.thinned(items, on_verbs=True))
    first, second = ({item.name for item in selection.share_of(kept, n)} for n in (0, 1))
    assert len(kept) == len(first | second) == 31 and values(kept, "anyio_backend") == set(LOOPS)
    assert [name.partition("[")[0] for name in first & second] == ["test_pinning"]
    assert min(len(first), len(second)) > 8


def test_a_machine_reads_every_file_that_has_a_test_for_it():
    for path in selection.TESTS.glob("*/test_*.py"):
        marks = ["sample"] if "mark.sample" in path.read_text() else []
        items = cases(path.parent.name, "test_tensors_fork", ["verbs"], marks=marks)
        kept = list(selection.thinned(items, on_verbs=True))
        for share in (0, 1):
            has_one = bool(list(selection.share_of(kept, share)))
            assert selection.has_nothing_for(share, path) != has_one, (path, share)
