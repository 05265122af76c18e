"""Which server is asked, with which secret, and what happens if it does not answer."""

import pickle

import fsspec
import pytest

import aiordma
from aiordma import sync
from aiordma.objects import MemoryStore, ObjectService

from .conftest import served

SECRET = "open-sesame"


@pytest.fixture(scope="module")
def guarded():
    with served(config=aiordma.Config(secret=SECRET)) as address:
        yield address


def test_host_port_and_secret_are_used(guarded):
    host, port = guarded.split(":")
    fs = fsspec.filesystem("aiordma", host=host, port=int(port), secret=SECRET)
    fs.pipe("a/b", b"1")
    for path in ("a", "/a", f"{guarded}/a"):
        assert fs.ls(path, detail=False) == [path + "/b"]
    assert fs.cat(f"aiordma://{guarded}/a/b") == fs.cat(f"aiordma://{host}/a/b") == b"1"
    for url, more in (("aiordma:///a/b", {"host": host}), (f"aiordma://{host}/a/b", {})):
        with fsspec.open(url, port=port, secret=SECRET, **more) as file:
            assert pickle.loads(pickle.dumps(file)).read() == b"1"
    assert dict(fs.get_mapper("")) == {"a/b": b"1"}
    with pytest.raises(ValueError, match="write '/12:30/log' for the folder"):
        fs.pipe("12:30/log", b"2")
    fs.pipe("/12:30/log", b"2")
    assert fs.cat(fs.find("")) == {"/12:30/log": b"2", "a/b": b"1"}
    fs.get_mapper("").clear()
    assert fs.ls("/") == []


def test_options_for_opening_pass_through_a_url(fs, url):
    fs.pipe_file(url, b"1", mode="wb")
    with fsspec.open(url, block_size=1 << 20, cache_type="readahead") as file:
        assert (file.blocksize, file.read()) == (1 << 20, b"1")


def test_what_cannot_be_meant_is_refused(fs, url):
    with pytest.raises(TypeError, match="no storage option 'secrets'; did you mean 'secret'"):
        fsspec.open(url, secrets=SECRET)
    with pytest.raises(ValueError, match="give the port once"):
        fsspec.filesystem("aiordma", host="localhost:1", port=2)
    with pytest.raises(ValueError, match="names no server"):
        fs.ls("/model")
    with pytest.raises(OSError, match="above the server's top"):
        fs.pipe(url + "/../../x", b"")
    with pytest.raises(ValueError, match="cuts a URL"):
        fsspec.open(url + "/a::b.txt", "wb")
    with pytest.raises(ValueError, match="storage option secret") as caught:
        fs.ls(url.replace("//", f"//me:{SECRET}@"))
    assert SECRET not in str(caught.value)


def test_each_secret_has_its_own_instance_and_none_shows(guarded):
    for spell in (
        lambda secret: {"secret": secret},
        lambda secret: {"config": aiordma.Config(secret=secret)},
        lambda secret: {"config": {"secret": secret, "verbs": {"lanes": 3}}},
    ):
        right, wrong = (fsspec.filesystem("aiordma", **spell(each)) for each in (SECRET, "wrong"))
        assert right is fsspec.filesystem("aiordma", **spell(SECRET))
        assert not pickle.loads(pickle.dumps(right)).exists(guarded + "/absent")
        with pytest.raises(aiordma.AuthError):
            wrong.exists(guarded + "/absent")
        shown = right, vars(right), right.to_json(), right.to_dict(), vars(right.servers)
        assert SECRET not in repr(shown)
    assert fsspec.AbstractFileSystem.from_json(right.to_json()).servers.config.verbs.lanes == 3


def test_an_ipv6_address_works_in_the_forms_that_the_error_gives(fs, tmp_path):
    with pytest.raises(ValueError, match=r"\[0:0:0:0:0:0:0:1\]:7471"):
        fsspec.open("aiordma://[::1]:7471/x")
    with sync.serve(ObjectService(MemoryStore()), "::1", port=0) as server:
        short, full = (f"aiordma://[{host}]:{server.port}" for host in ("::1", "0:0:0:0:0:0:0:1"))
        with fsspec.open(full + "/x", "wb") as file:
            file.write(b"1")
        fs.mv(short + "/x", short + "/d/")
        assert fs.cat(short + "/d/x") == b"1"
        assert len(fsspec.open_files(full + "/d/*")) == len(fs.glob(short + "/**/x")) == 1
        assert fsspec.filesystem("aiordma", host="::1", port=server.port).find("/") == ["/d/x"]


@pytest.mark.parametrize("trouble", ["down", "secret"])
def test_a_server_that_cannot_be_asked_is_not_an_empty_one(fs, guarded, port, logs, trouble):
    top = guarded if trouble == "secret" else f"127.0.0.1:{port}"
    mapper = fsspec.get_mapper(f"aiordma://{top}/run")
    for call in ("glob", "exists", "lexists", "isdir", "isfile", "find", "du", "ls", "rm", "cat"):
        for path in (top, top + "/run", top + "/run/step-*"):
            with pytest.raises(aiordma.ConnectError):
                getattr(fs, call)(path)
    for call in (
        lambda: list(fs.walk(top)),
        lambda: fsspec.open_files(f"aiordma://{top}/*"),
        lambda: fs.cat([top + "/a", top + "/b"], on_error="omit"),
        lambda: "key" in mapper,
        lambda: len(mapper),
        lambda: mapper.get("key"),
        lambda: mapper.getitems(["key"], on_error="omit"),
    ):
        with pytest.raises(aiordma.ConnectError):
            call()
    mapper.clear()  # which swallows every exception
    assert [error["event"] for error in logs("error")] == ["a mapper could not remove its keys"]
