"""`VerbsConfig.devices`, written as NCCL's users write it."""

import pytest

import aiordma
from aiordma._rdma.selection import Selection

from ..support.fabric import add_device

pytestmark = pytest.mark.anyio

PRESENT = "mlx5_0", "mlx5_1", "mlx5_2", "mlx5_10", "irdma0"


@pytest.mark.parametrize(
    ("setting", "first_ports", "named"),
    [
        ("", "mlx5_0 mlx5_1 mlx5_2 mlx5_10 irdma0", 0),
        ("mlx5_2,mlx5_1", "mlx5_2 mlx5_1", 2),
        ("=mlx5_1:1, mlx5_2:2", "mlx5_1", 2),
        ("mlx5_1:1:0", "mlx5_1", 1),
        ("mlx5", "mlx5_0 mlx5_1 mlx5_2 mlx5_10", 0),
        ("=irdma0,mlx5", "irdma0", 2),
        ("^mlx5_1,mlx5_2", "mlx5_0 mlx5_10 irdma0", 0),
        ("^mlx5_1, ^mlx5_2", "mlx5_0 mlx5_10 irdma0", 0),
        ("^mlx5", "irdma0", 0),
        ("^=mlx5,irdma0", "mlx5_0 mlx5_1 mlx5_2 mlx5_10", 0),
        ("^mlx5_0:2,mlx5_1:1", "mlx5_0 mlx5_2 mlx5_10 irdma0", 0),
        ("mlx5,^mlx5_0", "mlx5_1 mlx5_2 mlx5_10", 0),
    ],
)
def test_the_setting_means_what_it_does_to_nccl(setting, first_ports, named):
    selection = Selection(aiordma.VerbsConfig(devices=setting).devices, PRESENT)
    allowed = [card for card in selection.cards if card in PRESENT and selection.allows(card, 1)]
    assert (allowed, selection.named) == (first_ports.split(), named)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cards_that_are_left_out_are_never_opened(sysfs, join, monkeypatch):
    for name in PRESENT[:3]:
        add_device(sysfs, name)
    monkeypatch.setenv("AIORDMA_VERBS_DEVICES", "^mlx5_1,mlx5_2")
    with aiordma.allocate(1) as buffer:
        await buffer.pin()
        assert [device.name for device in buffer._pins.regions] == ["mlx5_0"]
    near, _ = await join(aiordma.Config(transports="verbs"))
    assert [path.device for path in near.statistics().paths] == ["mlx5_0"]
    assert "allows none of its ports" in near.statistics().paths_declined["mlx5_2"]
    for setting in ("^mlx5", "mlx5_0:2"):
        monkeypatch.setenv("AIORDMA_VERBS_DEVICES", setting)
        with pytest.raises(aiordma.ConnectError, match="mlx5_0: the `devices` setting allows none"):
            await join(aiordma.Config(transports="verbs"))
