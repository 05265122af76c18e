"""Who is let in with no settings, and where the secret comes from."""

import multiprocessing
import os
import pickle
import resource
import tempfile

import pytest

import aiordma
from aiordma import Config
from aiordma._base.secret import secret_of, users_own

from ..support.helpers import ask, echo, until
from ..support.programs import cli

pytestmark = pytest.mark.anyio
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def own(monkeypatch, tmp_path):
    """The path of the secret of a user who has none yet."""
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "home/.config/aiordma/secret"


@pytest.fixture
def second_place(own, tmp_path):
    """Where the secret goes, now that the home cannot hold it."""
    (tmp_path / "home").write_text("not a folder")
    return tmp_path / f"aiordma-{os.geteuid()}/secret"


async def refusals(server_config, client_config, logs, between=lambda: None):
    """What the dialling side raises, and what the listening side logs."""
    async with aiordma.serve(echo, port=0, config=server_config) as server:
        between()
        with pytest.raises(aiordma.AuthError) as raised:
            await aiordma.connect("127.0.0.1", server.port, config=client_config)
        warnings = []
        await until(lambda: warnings.extend(logs()) or warnings)
    return str(raised.value), warnings[0]["reason"]


async def test_another_user_is_refused_on_loopback_and_told_the_one_step(own, monkeypatch, logs):
    other = own.parent.parent / "other"
    switch = lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(other))  # noqa: E731
    raised, logged = await refusals(None, None, logs, switch)
    assert f"the user's own, in {other}/aiordma/secret" in raised
    assert f"the user's own, in {own}" in logged
    assert "set AIORDMA_SECRET here to the other side's" in raised
    assert "on the other side, set AIORDMA_SECRET to what `aiordma secret` prints here" in logged
    for path in (own, other / "aiordma/secret"):
        assert path.read_text().strip() not in raised + logged + repr(users_own())


async def test_what_the_command_prints_lets_another_host_in(own, monkeypatch):
    printed = cli("secret").stdout
    assert printed == own.read_text() and len(printed) == 65
    assert (own.stat().st_mode & 0o777, own.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert os.listdir(own.parent) == ["secret"]
    async with aiordma.serve(echo, port=0) as server:
        report = cli("doctor", "--json", status=1, AIORDMA_TRANSPORTS="tcp")
        assert printed.strip() not in report.stdout + report.stderr
        monkeypatch.setenv("HOME", "/nonexistent")
        for secret in (printed, printed.encode(), f"\ufeff {printed.strip()}\r\n"):
            async with aiordma.connect(
                f"localhost:{server.port}", config=Config(secret=secret)
            ) as c:
                assert await ask(c) == "hi"


async def test_the_error_says_where_a_given_secret_came_from(monkeypatch, logs):
    monkeypatch.setenv("AIORDMA_SECRET", "sesame")
    raised, logged = await refusals(Config(secret="barley"), None, logs)
    assert "from AIORDMA_SECRET" in raised and "from Config.secret" in logged
    assert not any(word in raised + logged for word in ("sesame", "barley"))


async def test_insecure_takes_both_sides(join, monkeypatch, logs):
    insecure = Config(insecure=True)
    for configs in [(insecure, None), (None, insecure)]:
        assert all("insecure" in text for text in await refusals(*configs, logs))
    monkeypatch.setenv("AIORDMA_INSECURE", "yes")
    near, _ = await join(Config(), insecure)
    assert near.is_connected
    with pytest.raises(ValueError, match=r"insecure .* and secret .* are both set"):
        Config(secret="sesame")


def test_a_binary_key_keeps_its_edges():
    key = b"\n\xff\x00 "
    assert secret_of(Config(secret=key)).value == key
    with pytest.raises(ValueError, match="secret must be a non-empty"):
        Config(secret=" \n")


def test_a_pickled_config_does_not_carry_the_users_own(own):
    assert users_own().value not in pickle.dumps(Config())


def _race(barrier, results):
    barrier.wait()
    results.put(users_own().value)


def _of_forks(count):
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count), context.SimpleQueue()
    racers = [context.Process(target=_race, args=(barrier, results)) for _ in range(count)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
        assert racer.exitcode == 0
    return {results.get() for _ in racers}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_racers_all_end_up_with_one(own):
    assert _of_forks(12) == {own.read_bytes().strip()}
    assert os.listdir(own.parent) == ["secret"]


def test_the_loser_of_a_race_takes_the_winners(own, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: own.write_text("the winner's"))
    assert users_own().value == b"the winner's"


def test_with_no_home_it_is_in_a_private_temporary_folder(second_place):
    secret = users_own()
    assert secret.value == second_place.read_bytes().strip()
    assert second_place.parent.stat().st_mode & 0o777 == 0o700
    assert str(second_place) in secret.origin and "Not a directory" in secret.origin


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("flaw", ["open", "linked", pytest.param("another's", marks=as_root)])
def test_a_temporary_folder_that_others_control_is_not_used(second_place, tmp_path, flaw):
    folder = tmp_path / "elsewhere" if flaw == "linked" else second_place.parent
    folder.mkdir(0o700)
    (folder / "secret").write_text("planted")
    if flaw == "linked":
        second_place.parent.symlink_to(folder)
    elif flaw == "open":
        folder.chmod(0o777)
    else:
        os.chown(folder, 12345, -1)
    assert _of_forks(2) == {users_own().value} != {b"planted"}
    if flaw == "open":
        assert "set AIORDMA_SECRET to one value" in cli("secret", status=1).stderr


@as_root
def test_another_users_file_is_not_used(own):
    own.parent.mkdir(parents=True)
    own.write_text("planted")
    os.chown(own, 12345, -1)
    assert users_own().value != b"planted"
    assert "not a file of this user's" in users_own().origin


@as_root
def test_another_users_link_is_not_followed(own, tmp_path):
    own.parent.mkdir(parents=True)
    (tmp_path / "public").write_text("known")
    own.symlink_to(tmp_path / "public")
    os.lchown(own, 12345, -1)
    assert users_own().value != b"known"


@as_root
def test_root_makes_nothing_in_another_users_home(own, tmp_path):
    (home := tmp_path / "home").mkdir()
    os.chown(home, 12345, -1)
    assert users_own().is_kept
    assert not os.listdir(home)


@pytest.mark.parametrize("typed", ["aiordma://me:hunter2@node", "node:1?secret=hunter2"])
def test_a_secret_typed_into_an_address_is_not_shown(typed):
    with pytest.raises(ValueError, match="takes no user") as raised:
        aiordma.connect(typed)
    assert "hunter2" not in str(raised.value)


def test_a_copied_file_is_tidied_and_closed_to_others(own, logs):
    own.parent.mkdir(parents=True)
    own.write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    own.chmod(0o644)
    assert users_own().value == b"open sesame"
    assert (own.stat().st_mode & 0o777, len(logs())) == (0o600, 1)


async def test_an_empty_file_is_an_error_and_no_secret(own):
    own.parent.mkdir(parents=True)
    own.write_text("\n")
    with pytest.raises(aiordma.AuthError, match="is empty; delete that file"):
        await aiordma.listen(port=0)


def test_a_lack_of_descriptors_does_not_change_the_secret(own):
    users_own()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot read the secret: Too many open files"):
            users_own()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
