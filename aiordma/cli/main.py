"""The ``aiordma`` command."""

import click

from .bench import bench
from .demo import demo
from .devices import devices
from .doctor import doctor
from .objects import objects
from .secret import secret


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aiordma")
def main() -> None:
    """RDMA for async Python. Settings come from AIORDMA_* variables."""


for command in (demo, devices, doctor, bench, objects, secret):
    main.add_command(command)
