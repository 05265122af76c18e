"""Prints, as JSON, each public name and command of a build, with the parameters that it takes."""

import importlib
import inspect
import json
from contextlib import suppress

from aiordma.cli.main import main

MODULES = "dask fsspec objects pipeline rpc streams sync telemetry weights"
MADE_BY_AIORDMA = {"Buffer", "Connection", "Context", "Grant", "Listener", "ObjectReader"}
MADE_BY_AIORDMA |= {"Queue", "RemoteBuffer", "Server"}


def parameters(thing):
    with suppress(TypeError, ValueError):  # what is not callable, or is compiled, has no signature
        return [
            {
                "name": "**" if each.kind is each.VAR_KEYWORD else each.name,
                "by_position": each.kind <= each.POSITIONAL_OR_KEYWORD,
                "required": each.default is each.empty and "VAR" not in each.kind.name,
            }
            for each in inspect.signature(thing).parameters.values()
            if each.kind is not each.VAR_POSITIONAL  # which no caller can name
        ]
    return []


def names(module):
    for name in module.__all__:
        thing = getattr(module, name)
        # The constructor of a class that only aiordma makes is not public.
        is_made_by_users = not isinstance(thing, type) or name not in MADE_BY_AIORDMA
        yield f"{module.__name__}.{name}", parameters(thing) if is_made_by_users else []
        # The manual says that a store's methods are not public.
        for base in getattr(thing, "__mro__", ()) if not name.endswith("Store") else ():
            for member in vars(base) if base.__module__.startswith("aiordma") else ():
                if not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", parameters(getattr(thing, member))


def commands(command, path):
    yield path, []
    yield from ((f"{path} {flag}", []) for each in command.params for flag in each.opts)
    for name in command.list_commands(None) if hasattr(command, "commands") else ():
        yield from commands(command.get_command(None, name), f"{path} {name}")


if __name__ == "__main__":
    found = dict(commands(main, "aiordma"))
    for name in ("aiordma", *(f"aiordma.{each}" for each in MODULES.split())):
        found.update(names(importlib.import_module(name)))
    print(json.dumps(found))
