"""The devices on which `Buffer.pin` pins, ahead of the transfers that will need them.

A connection does not choose its cards here, but in `_transports/verbs/`.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from .._base.config import Config
from .._base.errors import RegistrationError
from . import inventory
from .device import OpenDevice
from .selection import Selection
from .topology import Place


def devices_to_pin_on(
    places: Callable[[], Iterable[Place]], held: ExitStack
) -> tuple[list[OpenDevice], list[OpenDevice]]:
    """Those that take any memory, and of the others the nearest to memory in `places`.

    They stay open until `held` is closed.
    """
    in_use = OpenDevice.acquire_those_in_use()
    for device in in_use:
        held.callback(device.release)
    fixed = [device for device in in_use if device.takes == "any"]
    others = [device for device in in_use if device.takes == "nearest"]
    if not (fixed or others):
        fixed, others = _defaults(held)
    if len(others) > 1:
        host = inventory.current()
        nearest = host.topology.nearest(places(), host.fastest(device.name for device in others))
        others = [device for device in others if device.name in nearest]
    return fixed, others


def _defaults(held: ExitStack) -> tuple[list[OpenDevice], list[OpenDevice]]:
    """The same two lists, as a connection with `Config()` would most likely make them."""
    config, host = Config(), inventory.current()
    selection, devices = Selection(config.verbs.devices, host.topology.cards), {}
    for name in selection.cards if "verbs" in config.transports else ():
        if any(p.state == "ACTIVE" and selection.allows(name, p.number) for p in host.ports(name)):
            try:
                devices[name] = host.acquire(config.verbs, name)
            except LookupError as error:
                if selection.named:
                    raise RegistrationError(f"{name}: {error}; run `aiordma doctor`") from None
            else:
                held.callback(devices[name].release)
    if selection.named:
        return list(devices.values()), []
    if host.wants_one_card(devices):
        return [devices[name] for name in host.fastest(devices)[:1]], []
    return [], list(devices.values())
