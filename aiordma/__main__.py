"""Runs the command line, as `python -m aiordma`."""

from .cli.main import main

main(prog_name="aiordma")
