"""The command line. Its commands and flags are public; its Python names are not.

- `main.py` gathers the commands: `demo.py`, `devices.py`, `doctor.py`, `bench.py`, `objects.py`.
- `measure.py`, `partner.py`, `perftest.py`: the timing for `demo` and `bench`, and its far end.
- `common.py`: settings, the loop and errors. `files.py`: local files for `objects`.
"""
