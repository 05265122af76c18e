"""The ``aiordma`` command."""

import importlib

import click

_COMMANDS = (
    "bench",
    "demo",
    "devices",
    "doctor",
    "objects",
    "secret",
)  # each in a module of its name


class _Commands(click.Group):
    """Imports only the command that is run, so that each starts sooner."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:  # for "Did you mean"
            self.add_command(getattr(importlib.import_module(f".{name}", __package__), name))
        return super().get_command(ctx, cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aiordma")
def main() -> None:
    """RDMA for async Python. Settings come from AIORDMA_* variables."""
