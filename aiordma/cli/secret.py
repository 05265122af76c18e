"""``aiordma secret``: print the user's own secret, to give to other hosts."""

import os

import click

from .._base.secret import users_own


@click.command()
def secret() -> None:
    """Print this user's secret, which programs use unless they are given another.

    To let another host in, set AIORDMA_SECRET there to this. Hosts that share a home need nothing.
    """
    try:
        own = users_own()
    except OSError as error:
        raise click.ClickException(error.strerror or str(error)) from None
    if not own.is_kept:
        raise click.ClickException(f"each process here has {own.origin}; {own.remedy()}")
    if os.environ.get("AIORDMA_SECRET", "").strip():
        click.echo("AIORDMA_SECRET is set, so programs started here use that instead.", err=True)
    click.echo(own.value)
