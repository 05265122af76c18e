"""What every layer uses. Nothing here imports the rest of aiordma.

- `config.py`, `address.py`, `errors.py`, `log.py`: settings, addresses, exceptions and logging.
- `schema.py`, `types.py`, `refusals.py`: a message's type, and saying why an item does not fit it.
- `survey.pyx`, `traits.py`: looking over a value for what msgspec would get wrong.
- `dropped_fields.py`, `rules.py`, `array_types.py`: finding what a message would lose.
- `stand_ins.py`, `post_init.py`: decoding dataclasses that would change their own fields.
- `raw/`, `copy.h`: raw memory, and fast copies of it.
- `helpers.h`: threads that share a large copy.
- `interruptions.py`, `guard.pyx`, `catching.py`: surviving an exception from a signal handler.
- `fork.py`: cutting off a forked child. `time_slice.py`, `clock.pxd`: making a busy task yield.
- `services.py`: which kind of service a server runs. `timeouts.py`: checking a timeout.
- `workers.py`: threads for calls that block. `backoff.py`: the pause before dialling again.
"""

from importlib.util import find_spec

if find_spec(f"{__name__}.guard") is None:
    raise ImportError(
        f"{__file__.rpartition('/_base/')[0]} is aiordma's source, which has not been compiled; "
        "run `pip install -e .` in that clone, or run Python in another folder"
    )
