"""Cost grows no faster than the job. Work, memory and bytes are counted, and nothing is timed."""

import random
import sys
import tracemalloc
from pathlib import Path

import fsspec
import pytest

from aiordma import sync
from aiordma.fsspec._open import Reading
from aiordma.objects import ObjectClient

from ..support.helpers import KIB, MIB, noise
from ..support.programs import run
from ..support.slow_link import carried, run_on_slow_link
from .conftest import contents, fill, served


def calls_on_the_loop(call):
    """The Python calls that `call` causes on the loop thread, where both ends run."""

    async def profile(function):
        sys.setprofile(function)

    def count(*_):
        nonlocal calls
        calls += 1

    calls = 0
    sync.submit(profile, count).result()
    try:
        call()
    finally:
        sync.submit(profile, None).result()
    return calls


@pytest.mark.parametrize("size", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_ten_times_the_files_take_ten_times_the_work(fs, tmp_path, size):
    def costs(count):
        with served() as top:
            fs.pipe({f"{top}/a/{number // 4}/{number}": b"" for number in range(count)})
            calls = {
                "find": lambda: fs.find(f"{top}/a"),
                "glob": lambda: fs.glob(f"{top}/a/*/*"),
                "walk": lambda: list(fs.walk(f"{top}/a")),
                "du": lambda: fs.du(f"{top}/a"),
                "cat": lambda: fs.cat(f"{top}/a/**", recursive=True),
                "get": lambda: fs.get(f"{top}/a", tmp_path / str(count), recursive=True),
                "put": lambda: fs.put(f"{tmp_path}/{count}/", f"{top}/a", recursive=True),
                "cp": lambda: fs.cp(f"{top}/a/*", f"{top}/b", recursive=True),
                "mv": lambda: fs.mv(f"{top}/b/**", f"{top}/c"),
                "rm": lambda: fs.rm(f"{top}/c", recursive=True),
            }
            return {name: calls_on_the_loop(call) for name, call in calls.items()}

    few, many = costs(size), costs(10 * size)
    assert {name: many[name] / few[name] for name in few if many[name] > 12 * few[name]} == {}


def test_find_asks_once_however_many_folders_there_are(fs, url, folder, monkeypatch):
    fill(folder, {f"{number}/f": b"" for number in range(50)})
    scans, scan = [], ObjectClient.scan
    monkeypatch.setattr(ObjectClient, "scan", lambda *a, **k: scans.append(a) or scan(*a, **k))
    assert (len(fs.find(url)), fs.du(url), len(scans)) == (50, 0, 2)


@pytest.mark.parametrize(
    ("count", "size"), [(20, 3 * MIB), pytest.param(120, 9 * MIB, marks=pytest.mark.long)]
)
def test_many_large_files_move_in_a_fixed_amount_of_memory(fs, url, tmp_path, count, size):
    def peak(call, *arguments, **options):
        tracemalloc.reset_peak()
        call(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]

    (source := tmp_path / "source").mkdir()
    for number in range(count):
        with open(source / str(number), "wb") as sparse:
            sparse.truncate(size)
    values = dict.fromkeys((f"{url}/c/{number}" for number in range(count)), bytes(size))
    tracemalloc.start()
    try:
        peaks = [
            peak(fs.put, source, url + "/a", recursive=True),
            peak(fs.get, url + "/a", tmp_path / "copy", recursive=True),
            peak(fs.cp, url + "/a", url.replace("127.0.0.1", "localhost") + "/b", recursive=True),
            peak(fs.pipe, values),
            peak(fs.cat, url + "/a/*") - count * size,
        ]
    finally:
        tracemalloc.stop()
    assert fs.du(url) == 3 * count * size
    fs.rm(url, recursive=True)
    assert max(peaks) < 40 * MIB


@pytest.fixture
def fetched(monkeypatch):
    """The size of each range that an open file fetches."""

    async def counted(reading, into, readinto=Reading.readinto):
        sizes.append(count := await readinto(reading, into))
        return count

    sizes = []
    monkeypatch.setattr(Reading, "readinto", counted)
    return sizes


def test_reading_ahead_goes_on_only_while_it_is_of_use(fs, url, fetched):
    fs.pipe(url, data := noise(8 * MIB))
    with fs.open(url) as file:
        assert b"".join(file) == data
    assert sum(fetched) == len(data)
    assert len(fetched) <= len(data) // (128 * KIB)
    fetched.clear()
    pick = random.Random(0)
    with fs.open(url) as file:
        for _ in range(200):
            file.seek(start := pick.randrange(len(data)))
            assert file.read(100) == data[start : start + 100]
        assert sum(fetched) < 200 * 8 * KIB
        for _ in range(500):
            file.seek(start := max(0, file.tell() + pick.randint(-300 * KIB, 200 * KIB)))
            count = pick.choice([1, 5 * KIB, 70 * KIB, 300 * KIB]) + pick.randrange(9)
            assert file.read(count) == data[start : start + count]


@pytest.mark.parametrize("order", ["as saved", "shuffled", "every other"])
def test_a_checkpoint_of_small_tensors_is_read_about_once(url, fetched, order):
    import torch
    from torch.distributed import checkpoint

    names = [f"{number:03}" for number in range(100)]
    if order == "shuffled":
        random.Random(0).shuffle(names)
    state = {name: torch.randn(16 * KIB) for name in names}
    names = sorted(names)[:: 2 if order == "every other" else 1]
    loaded = {name: torch.zeros(16 * KIB) for name in names}
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(state, checkpoint_id=url)
        checkpoint.load(loaded, checkpoint_id=url)
    assert all(torch.equal(loaded[name], state[name]) for name in names)
    assert sum(fetched) < 1.3 * len(names) * 64 * KIB


def move_over_the_link(scratch, size):
    """What the link carries for each way to move a long file and some short ones."""
    scratch, fs, costs = Path(scratch), fsspec.filesystem("aiordma"), {}
    sizes = [size * 7 // 8, size // 16, size // 16]
    files = fill(scratch / "source", {str(n): noise(each, n) for n, each in enumerate(sizes)})
    (scratch / "store").mkdir()

    def command(*arguments):
        run("-m", "aiordma", "objects", *arguments)

    def by_open_files():
        for name, data in files.items():
            with fs.open(f"{top}/a/{name}") as file:
                assert b"".join(file) == data

    with served(scratch / "store") as address:
        top = f"aiordma://{address}"
        for name, call in {
            "put": lambda: fs.put(scratch / "source", top + "/a", recursive=True),
            "open": by_open_files,
            "get": lambda: fs.get(top + "/a", scratch / "a", recursive=True),
            "put -r": lambda: command("put", "-r", top + "/b", scratch / "source"),
            "mv": lambda: fs.mv(top + "/b", top + "/c"),
            "get -r": lambda: command("get", "-r", top + "/c", scratch / "c"),
        }.items():
            before = carried()
            call()
            costs[name] = (carried() - before) / size
    assert contents(scratch / "a") == contents(scratch / "c") == files
    return costs


@pytest.mark.parametrize("size", [320 * KIB, pytest.param(10 * MIB, marks=pytest.mark.long)])
def test_a_slow_link_carries_the_bytes_about_once(tmp_path, size):
    costs = run_on_slow_link(move_over_the_link, str(tmp_path), size).value
    assert costs.pop("mv") < 0.1
    assert all(1 < cost < 1.25 for cost in costs.values()), costs
