"""The devices that `Buffer.pin` uses while no connection has one open.

A connection does not choose its card here, but in `_transports/verbs/setup.py`.
"""

from .._base.config import Config
from .._base.errors import RegistrationError
from . import sysfs
from .device import OpenDevice


def acquire_default_devices() -> list[OpenDevice]:
    """Of those with an active port: all that the settings name, or else the first."""
    config = Config()
    names = [
        name
        for name in config.verbs.devices or sysfs.device_names()
        if "verbs" in config.transports and any(p.state == "ACTIVE" for p in sysfs.ports(name))
    ]
    devices: list[OpenDevice] = []
    try:
        for name in names if config.verbs.devices else names[:1]:
            devices.append(OpenDevice.acquire(config.verbs, name))
    except OSError as error:
        for device in devices:
            device.release()
        raise RegistrationError(f"cannot open {name}: {error}; run `aiordma doctor`") from None
    return devices
