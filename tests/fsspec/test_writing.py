"""What is stored when a file is closed, fails or is dropped, through any wrapper."""

import contextlib
import gc
import gzip
import io
import pickle

import fsspec
import pytest

from aiordma import sync
from aiordma.fsspec import _write_file

from ..support.helpers import MIB, noise, until
from ..support.programs import run

OPENERS = {
    "binary": lambda fs, url: fs.open(url, "wb"),
    "text": lambda fs, url: fs.open(url, "w"),
    "gzip": lambda fs, url: fs.open(url, "wb", compression="gzip"),
    "gzip text": lambda fs, url: fs.open(url, "wt", compression="gzip"),
    "wrapped text": lambda fs, url: io.TextIOWrapper(fs.open(url, "wb")),
    "wrapped buffer": lambda fs, url: io.BufferedWriter(fs.open(url, "wb")),
    "by URL": lambda fs, url: fsspec.open(url, "wb"),
    "text by URL": lambda fs, url: fsspec.open(url, "w"),
    "gzip text by URL": lambda fs, url: fsspec.open(url, "wt", compression="gzip"),
    "closing": lambda fs, url: contextlib.closing(fs.open(url, "wb")),
}
FILES = list(OPENERS)[:6]


def write(file, text):
    file.write(text if isinstance(file, io.TextIOBase) else text.encode())


def read(fs, url, how):
    return (gzip.decompress if "gzip" in how else bytes)(fs.cat(url)).decode()


@pytest.mark.parametrize("how", OPENERS)
def test_a_with_stores_the_file_unless_it_ends_by_an_exception(fs, url, how):
    with OPENERS[how](fs, url) as file:
        write(file, "good")
    with pytest.raises(ZeroDivisionError), OPENERS[how](fs, url) as file:
        write(file, "half")
        raise ZeroDivisionError
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        write(stack.enter_context(OPENERS[how](fs, url + "-new")), "half")
        raise KeyboardInterrupt
    assert read(fs, url, how) == "good"
    assert not fs.exists(url + "-new")


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_in_front_stores_no_half_file(fs, url, cache):
    class Reporter(contextlib.AbstractContextManager):
        def __exit__(self, *exception):
            with fsspec.open(f"{cache}::{url}-report", "w") as file:
                file.write("report")

    fs.pipe(url, b"good")
    with pytest.raises(KeyError), Reporter(), fsspec.open(f"{cache}::{url}", "w") as file:
        file.write("half")
        raise KeyError
    with fsspec.open(f"{cache}::{url}") as file:
        assert file.read() == fs.cat(url) == b"good"
    assert fs.cat(url + "-report") == b"report"


def test_files_can_be_saved_while_an_exception_is_handled(fs, url):
    class Reporter(contextlib.AbstractContextManager):
        def __exit__(self, *exception):
            with fsspec.open(url + "/report", "w") as file:
                file.write("report")

    log = fs.open(url + "/log", "w")
    try:
        with Reporter():
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        with fsspec.open(url + "/checkpoint", "w") as file:
            file.write("checkpoint")
        log.write("log")
        log.close()
    assert list(fs.cat(url + "/*").values()) == [b"checkpoint", b"log", b"report"]


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zip", "txt"])
def test_each_compression_is_stored_also_by_a_transaction(fs, url, ending):
    with fs.transaction:
        with fs.open(url := f"{url}.{ending}", "wb", compression="infer") as file:
            file.write(data := b"data" * 1000)
        assert not fs.exists(url)
    assert (fs.size(url) < len(data)) == (ending not in ("zip", "txt"))
    with fs.open(url, compression="infer") as file:
        assert file.read() == data


@pytest.mark.parametrize("in_cycle", [False, True])
@pytest.mark.parametrize("how", FILES)
def test_a_dropped_file_is_stored_only_if_it_replaces_nothing(fs, url, logs, how, in_cycle):
    for text in ("first", "second"):
        holder = [OPENERS[how](fs, url)]
        write(holder[0], text)
        holder += [holder] * in_cycle
        del holder
        gc.collect(1)
        if not fs.exists(url) or (text == "second" and in_cycle):
            gc.collect()
        assert read(fs, url, how) == "first"
    (error,) = logs("error")
    assert "does not replace" in error["event"]
    assert url.endswith(error["path"])


def test_a_long_pickle_is_stored_unclosed(fs, url):
    pickle.dump(data := noise(9 * MIB), fs.open(url, "wb"))
    assert pickle.load(fs.open(url)) == data


def test_a_file_that_is_freed_on_the_loop_thread_is_stored(fs, url):
    async def drop():
        files.clear()

    files = [fs.open(url, "w", compression="gzip")]
    files[0].write("whole")
    sync.submit(drop).result()
    sync.submit(until, lambda: not _write_file._storing).result()
    assert read(fs, url, "gzip") == "whole"


def test_an_async_file_that_is_dropped_is_reported(fs, url, logs):
    async def forget():
        await (await fs.open_async(url, "wb")).write(b"data")

    sync.submit(forget).result()
    assert [error["event"] for error in logs("error")] == [
        "a file was not closed, so it is not stored"
    ]


AT_EXIT = """
import atexit, fsspec, gzip, sys, threading

@atexit.register
def save():
    with fsspec.open(f"{url}/checkpoint", "wb") as file:
        file.write(bytes(20 << 20))
    fsspec.filesystem("aiordma").put(sys.executable, f"{url}/put")
    if is_early:
        log.write(" and last")

url, is_early = sys.argv[1], len(sys.argv) > 2
if is_early:
    log = fsspec.open(f"{url}/log", "w").open()
    log.write("first")
    (old := fsspec.open(f"{url}/old", "wb").open()).write(b"half")
    packed = gzip.GzipFile(fileobj=fsspec.open(f"{url}/packed", "wb").open())
    packed.write(b"whole")

    def never_finish():
        with fsspec.open(f"{url}/unfinished", "wb"):
            has_begun.set()
            threading.Event().wait()

    has_begun = threading.Event()
    threading.Thread(target=never_finish, daemon=True).start()
    has_begun.wait()
"""


@pytest.mark.parametrize("early", [[], ["early"]], ids=["first use", "open files"])
def test_files_are_written_as_the_program_ends(fs, url, early):
    fs.pipe(url + "/old", b"good")
    errors = run("-c", AT_EXIT, url.replace("127.0.0.1", "localhost"), *early).stderr
    assert fs.size(url + "/checkpoint") == 20 * MIB
    assert fs.exists(url + "/put")
    if early:
        assert fs.cat(url + "/log") == b"first and last"
        assert read(fs, url + "/packed", "gzip") == "whole"
        assert fs.cat(url + "/old") == b"good"
        assert "does not replace" in errors
        assert not fs.exists(url + "/unfinished")
