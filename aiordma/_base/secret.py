"""The secret that two sides prove to each other: the one that was set, or else the user's own."""

import errno
import os
import secrets
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .config import Config, bare_text
from .errors import AuthError
from .log import log, printable

# Another process would not meet these, so passing on to the next place would part the two.
_PASSING_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE
_OF_THIS_PROCESS = secrets.token_hex(32).encode()  # made at import, so that every fork has it


class Secret(NamedTuple):
    """`value` is None for an insecure side. `origin` completes "this side's secret is"."""

    value: bytes | None
    origin: str

    def __repr__(self) -> str:
        return f"<the secret that is {self.origin}>"

    @property
    def is_kept(self) -> bool:
        """False if it ends with this process."""
        return self.value is not _OF_THIS_PROCESS

    def remedy(self, *, dials: bool = False) -> str:
        """The one step that makes two sides agree. A listener has other clients, so it stays."""
        if dials:
            return (
                "set AIORDMA_SECRET here to the other side's, "
                "which `aiordma secret` prints there unless it was given another"
            )
        if not self.is_kept:
            return "set AIORDMA_SECRET to one value on both sides"
        if self.origin.startswith("from"):
            return "set AIORDMA_SECRET, or Config.secret, to the same value on the other side"
        return "on the other side, set AIORDMA_SECRET to what `aiordma secret` prints here"


def secret_of(config: Config) -> Secret:
    if config.insecure:
        return Secret(None, "none")
    if config.secret is None:
        return users_own()
    is_from_variable = config.secret == bare_text(os.environ.get("AIORDMA_SECRET", ""))
    origin = "from AIORDMA_SECRET" if is_from_variable else "from Config.secret"
    return Secret(_tidied(config.secret), origin)


def _tidied(secret: str | bytes) -> bytes:
    """Bytes that were read from a text file count as that text. A binary key stays whole."""
    if isinstance(secret, str):
        return secret.encode(errors="surrogateescape")
    text = bare_text(secret.decode(errors="surrogateescape"))
    return text.encode() if text and text.isprintable() else secret


def users_own() -> Secret:
    """Read it afresh each time, and make it at first use."""
    passed_over: list[str] = []
    folders: list[Callable[[], Path]] = [_config_folder, _temporary_folder]
    for folder in folders:
        try:
            path = folder() / "secret"
            value = _read(path) if os.path.lexists(path) else _make(path)
        except AuthError:
            raise
        except OSError as error:
            if error.errno in _PASSING_FAULTS:
                raise OSError(error.errno, f"cannot read the secret: {error.strerror}") from None
            passed_over.append(printable(f"{error.filename}: {error.strerror}"))
        else:
            why = "".join(f" ({each})" for each in passed_over)
            return Secret(value, f"the user's own, in {printable(str(path))}{why}")
    why = "; ".join(passed_over)
    return Secret(_OF_THIS_PROCESS, f"a random one, since no file could be made for it ({why})")


def _config_folder() -> Path:
    base = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME", "").strip())
    if not os.path.isabs(base):  # the XDG specification says to ignore such a one
        base = os.path.expanduser("~/.config")
    if not os.path.isabs(base):
        raise OSError(errno.ENOENT, "this user has no home", base)
    folder = Path(base, "aiordma")
    there = next(filter(os.path.exists, (folder, *folder.parents)))
    # Under `sudo -E` root has a user's home, and folders made there would lock that user out.
    if (there == folder or os.geteuid() == 0) and not _is_trusted(os.stat(there)):
        raise OSError(errno.EACCES, "it belongs to another user", str(there))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def _temporary_folder() -> Path:
    import tempfile

    (folder := Path(tempfile.gettempdir(), f"aiordma-{os.geteuid()}")).mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:  # a link's mode is 0o777
        raise OSError(errno.EACCES, "it is not this user's alone", str(folder))
    return folder


def _make(path: Path) -> bytes:
    """A link shows the file whole or not at all, and only one racer's succeeds, on NFS too."""
    import tempfile

    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    return _read(path)


def _is_trusted(found: os.stat_result) -> bool:
    """Whoever could put a file or a link here would know the secret. Root may mount one for us."""
    return found.st_uid in (os.geteuid(), 0)


def _read(path: Path) -> bytes:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        if not (stat.S_ISREG(found.st_mode) and _is_trusted(found) and _is_trusted(path.lstat())):
            raise OSError(errno.EACCES, "it is not a file of this user's", str(path))
        if found.st_mode & 0o077 and found.st_uid == os.geteuid():
            with suppress(OSError):  # on a read-only mount
                os.fchmod(file.fileno(), 0o600)
                log("warning", "closed the secret's file to other users", path=printable(str(path)))
        if not (value := file.read().strip()):
            shown = printable(str(path))
            raise AuthError(f"the secret in {shown} is empty; delete that file to get a new one")
    return _tidied(value)
