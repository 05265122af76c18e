"""`Config` and `VerbsConfig`, from arguments and from the environment."""

import pickle

import numpy as np
import pytest

from aiordma import Config, RemoteBuffer, VerbsConfig


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("transports", "TCP", ("tcp",)),
        ("transports", " shm, tcp ,", ("shm", "tcp")),
        ("transports", "", ("shm", "verbs", "tcp")),
        ("queue_bytes", "4MiB", 4 << 20),
        ("listener_bytes", "2GiB", 2 << 30),
        ("queue_bytes", " 1.5 kib ", 1536),
        ("max_message", "2GB", 2 * 10**9),
        ("max_message", "64M", 64 << 20),
        ("spin", "500 ms", 0.5),
        ("spin", "1e-3", 0.001),
        ("peer_timeout", "  ", 10.0),
        ("max_queues", " 08 ", 8),
        ("secret", "open sesame\n", "open sesame"),
        ("secret", "", None),
        ("verbs.binding", "IBVerbs", "ibverbs"),
        ("verbs.devices", "mlx5_0, mlx5_1", ("mlx5_0", "mlx5_1")),
        ("verbs.gid_index", "auto", None),
        ("verbs.traffic_class", "0x68", 104),
        ("verbs.mtu", "1024", 1024),
    ],
)
def test_variables_work_as_people_type_them(monkeypatch, field, text, value):
    monkeypatch.setenv("AIORDMA_" + field.upper().replace(".", "_"), text)
    config = Config()
    assert getattr(config.verbs if "." in field else config, field.split(".")[-1]) == value


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("transports", ()),
        ("transports", "rdma"),
        ("transports", [1]),
        ("secret", ""),
        ("spin", -1),
        ("spin", float("nan")),
        ("connect_timeout", 0),
        ("close_timeout", None),
        ("queue_bytes", "4 parsecs"),
        ("listener_bytes", "1024"),
        ("max_message", True),
        ("max_queues", 1.5),
        ("verbs", {}),
        ("verbs.mtu", 1500),
        ("verbs.retry_count", 7),
        ("verbs.binding", "ucx"),
    ],
)
def test_a_bad_value_names_the_field_and_what_it_accepts(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be "):
        (VerbsConfig if "." in field else Config)(**{field.split(".")[-1]: value})


def test_arguments_beat_variables_and_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("AIORDMA_SECRET", "sesame")
    monkeypatch.setenv("AIORDMA_SPIN", "fast")
    with pytest.raises(ValueError, match=r"spin \(from AIORDMA_SPIN\) must be seconds.*'fast'"):
        Config()
    assert Config(spin=0, secret=None).secret is None
    assert "sesame" not in repr(Config(spin=0))
    with pytest.raises(AttributeError):
        Config(spin=0).spin = 1


def test_numpys_numbers_are_numbers():
    given = Config(queue_bytes=np.int64(1 << 20), max_queues=np.uint8(8), spin=np.float32(0.5))
    assert repr(given) == repr(Config(queue_bytes=1 << 20, max_queues=8, spin=0.5))
    with pytest.raises(ValueError, match="max_queues must be"):
        Config(max_queues=np.True_)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("AIORDMA_TRANSPORT", "AIORDMA_TRANSPORTS"),
        ("AIORDMA_GID_INDEX", "AIORDMA_VERBS_GID_INDEX"),
        ("aiordma_secret", "AIORDMA_SECRET"),
        ("AIORDMA_SERVICE_HOST", None),
        ("AIORDMA_PORT_7471_TCP", None),
    ],
)
def test_a_misspelt_variable_warns_once_without_its_value(monkeypatch, logs, name, nearest):
    monkeypatch.setenv(name, "sesame")
    assert Config() == Config()
    warnings = logs()
    assert [each["nearest"] for each in warnings] == ([nearest] if nearest else [])
    assert "sesame" not in str(warnings)


@pytest.mark.parametrize(
    ("module", "value"),
    [(b"_config", Config(spin=1)), (b"_remote", RemoteBuffer("0" * 32, 1, bytes(16), 2, 3))],
)
def test_a_pickle_names_no_private_module_and_the_first_releases_still_loads(module, value):
    pickled = pickle.dumps(value, protocol=2)
    assert b"aiordma._" not in pickled
    older = pickled.replace(b"caiordma\n", b"caiordma." + module + b"\n")
    assert older != pickled
    assert pickle.loads(older) == pickle.loads(pickled) == value
