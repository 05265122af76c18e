"""``aiordma://`` as a program that expects files sees it."""

import errno
import io
import pickle

import fsspec
import numpy as np
import pytest

import aiordma
from aiordma.objects import ChangedError, DirectoryStore, ObjectService

from ..support.helpers import LARGE, MIB, noise
from ..support.programs import run, serving


def test_a_file_seeks_and_reads_one_version(fs, url):
    fs.pipe(url, data := noise(3 * MIB))
    with fsspec.open(url) as file:
        assert (file.seek(-5, io.SEEK_END), file.read(9), file.read()) == (
            3 * MIB - 5,
            data[-5:],
            b"",
        )
        file.seek(7)
        assert file.readinto(into := np.zeros(MIB // 4, "f4")) == MIB
        assert into.tobytes() == data[7 : 7 + MIB]
        assert pickle.loads(pickle.dumps(file)).read(3) == file.read(3) == data[7 + MIB :][:3]
        fs.pipe(url, bytes(3 * MIB))
        with pytest.raises(ChangedError):
            file.read()


@pytest.mark.parametrize("ends", [(None, 3), (-3, None), (2, -2), (4, 99), (99, None), (5, 2)])
def test_ranges_are_as_slices(fs, url, ends):
    fs.pipe(url, data := b"0123456789")
    assert fs.cat_file(url, *ends) == data[slice(*ends)]


@pytest.mark.parametrize("size", [0, 5, 9 * MIB])
def test_a_write_shows_only_when_closed(fs, url, size, logs):
    with fs.open(url, "wb") as file:
        file.write(data := noise(size))
        file.write(b"end")
        file.flush()
        assert not fs.exists(url)
    with pytest.raises(ZeroDivisionError), fs.open(url, "wb") as file:
        file.write(bytes(size))
        raise ZeroDivisionError
    fs.open(url, "wb").write(bytes(size))
    (error,) = logs("error")
    assert "not closed" in error["event"]
    assert fs.cat(url) == data + b"end"


def test_text_compression_and_transactions(fs, url):
    with fsspec.open(url + "/a b/é.gz", "wt", compression="infer") as file:
        file.write("línea\n")
    with fsspec.open(url + "//a b/./é.gz", "rt", compression="infer") as file:
        assert list(file) == ["línea\n"]
    with fs.transaction:
        with fs.open(url + "/later", "wb") as file:
            file.write(b"1")
        assert not fs.exists(url + "/later")
    fs.mv(url + "/later", url + "//later")
    assert fs.cat(url + "/later") == b"1"


def test_errors_are_those_of_files(fs, url):
    fs.pipe(url + "/folder/file", b"data")
    for error, call, *arguments in [
        (FileNotFoundError, fs.open, "/absent"),
        (FileNotFoundError, fs.cat, "/absent"),
        (FileNotFoundError, fs.ls, "/absent"),
        (FileNotFoundError, fs.rm, "/absent"),
        (IsADirectoryError, fs.open, "/folder"),
        (IsADirectoryError, fs.cat_file, "/folder"),
        (IsADirectoryError, fs.rm, "/folder"),
        (FileExistsError, fs.open, "/folder/file", "xb"),
        (NotADirectoryError, fs.pipe, "/folder/file/below", b""),
        (io.UnsupportedOperation, fs.open, "/folder/file", "ab"),
    ]:
        with pytest.raises(error):
            call(url + arguments[0], *arguments[1:])
    with pytest.raises(OSError, match="not empty") as caught:
        fs.rmdir(url + "/folder")
    assert caught.value.errno == errno.ENOTEMPTY
    assert fs.cat(url + "/folder/file") == b"data"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.sample
async def test_async_calls_on_each_transport(configure, tmp_path):
    config = configure()
    fs = fsspec.filesystem("aiordma", config=config, asynchronous=True, skip_instance_cache=True)
    service = ObjectService(DirectoryStore(tmp_path))
    async with aiordma.serve(service, port=0, config=config) as server:
        async with await fs.open_async(path := f"localhost:{server.port}/a/b", "wb") as file:
            await file.write(data := noise(LARGE))
        assert await fs._ls(path[:-2], detail=False) == [path]
        async with await fs.open_async(path) as file:
            file.seek(1)
            assert await file.read() == data[1:]


def test_an_open_file_survives_a_restart_of_the_server(fs, tmp_path, port):
    (tmp_path / "key").write_bytes(data := noise(MIB))
    with serving(tmp_path, port=port) as server:
        file = fs.open(f"{server.address}/key")
        assert file.read(4) == data[:4]
    with serving(tmp_path, port=port), file:
        assert file.read() == data[4:]


def test_a_file_system_and_its_files_survive_a_fork(url):
    program = f"""if True:
        import fsspec, os, pickle
        (fs := fsspec.filesystem("aiordma")).pipe({url!r}, bytes(range(256)) * 4096)
        file, unfinished = fs.open({url!r}), fs.open({url!r} + "-new", "wb")
        unfinished.write(b"whole")
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0 and not fs.exists({url!r} + "-new")
        unfinished.close()
        print(file.read()[-1], pickle.loads(pickle.dumps(fs)).size({url!r}))
    """
    assert run("-c", program).stdout == "255 1048576\n" * 2
