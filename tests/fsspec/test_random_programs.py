"""Random programs of file operations, on ``aiordma://`` and on fsspec's local file system.

The same files must result, or the call is refused and changes nothing. fsspec reads a local name
with a bracket as a pattern, so on that side each odd name is spelled in hexadecimal.
"""

import glob
import os
import random
import shutil
from collections import Counter
from contextlib import suppress

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from aiordma import sync

from .conftest import contents, fill, served

NAMES = [
    *("a", "ab", "a.b", "a b", " a", "a ", ".a", "...", "a.", "-r", "~", "a\\b", "a\nb", "12:30"),
    *("r[2]", "[", "]", "[!a]", "a*", "*a*", "a?", "?", "{a,b}", "(a|b)+", "$a", "a::b"),
    *("%41", "A", "100%", "a#b", "a&b=c", "a@b", "é", "e\u0301", "模型", "🙂", "x" * 100),
]
SEEDS = int(os.environ.get("AIORDMA_TEST_SEEDS", 100))
ALL = "*"  # the one wildcard that both sides are given


def hexadecimal(path):
    parts = [part for part in path.split("/") if part not in ("", ".")]
    name = "/".join(part if part == ALL else part.encode().hex() for part in parts)
    return name + "/" * path.endswith("/")


def from_hexadecimal(path):
    return "/".join(bytes.fromhex(part).decode() for part in path.split("/"))


class Side:
    """A file system, with a folder on it and a local one for `put` and `get`."""

    def __init__(self, fs, top, local, spell=str, read=str):
        self.fs, self.top, self.local, self.spell, self.read = fs, top, local, spell, read

    def there(self, path):
        return [*map(self.there, path)] if type(path) is list else f"{self.top}/{self.spell(path)}"

    def here(self, path):
        return [*map(self.here, path)] if type(path) is list else f"{self.local}/{self.spell(path)}"

    def names(self, listed):
        top = self.fs._strip_protocol(self.top)
        assert all(name.startswith(top) for name in listed)
        return sorted(self.read(name[len(top) :].lstrip("/")) for name in listed)

    def run(self, call, source, target, data, recursive):
        fs, path = self.fs, self.there(source)
        match call:
            case "pipe":
                fs.pipe(path, data)
            case "wb" | "xb":
                with fs.open(path, call) as file:
                    file.write(data)
            case "touch":
                fs.touch(path)
            case "rm":
                fs.rm(path, recursive=recursive)
            case "rm_file":
                fs.rm_file(path)
            case "cp":
                fs.cp(path, self.there(target), recursive=recursive)
            case "mv":
                fs.mv(path, self.there(target), recursive=recursive)
            case "get":
                fs.get(path, self.here(target), recursive=recursive)
            case "put":
                fs.put(self.here(source), self.there(target), recursive=recursive)
            case "ls":
                return self.names(fs.ls(path, detail=False))
            case "find":
                return self.names(fs.find(path, maxdepth=len(data) % 3 or None, withdirs=recursive))
            case "walk":
                return sorted((self.names([t]), len(d), len(f)) for t, d, f in fs.walk(path))
            case _:
                return getattr(fs, call)(path)


class Local(LocalFileSystem):
    """It copies no empty folders, and does for `mv` and `rm` what a shell would."""

    def _open(self, path, mode="rb", **options):
        if mode == "xb":  # older versions make folders only for "wb"
            self.makedirs(self._parent(path), exist_ok=True)
        return super()._open(path, mode, **options)

    def cp_file(self, source, target, **options):
        if not self.isdir(source):
            super().cp_file(source, target, **options)

    def rm(self, path, recursive=False):
        if recursive and type(path) is list:  # as fsspec does for every other store
            path = list(filter(self.exists, path)) or path
        super().rm(self.expand_path(path) if ALL in path else path, recursive)

    def mv(self, source, target, recursive):
        many = type(source) is list or ALL in source
        if many or (target.endswith("/") and self.isfile(source)):
            for each in self.expand_path(source):
                self.merge(each, os.path.join(target, os.path.basename(each)))
        elif self.isdir(source) and self.isdir(target) and not os.path.samefile(source, target):
            self.merge(source, os.path.join(target, os.path.basename(source)))
        else:
            super().mv(source, target)

    def merge(self, source, target):
        source, target = source.rstrip("/"), target.rstrip("/")
        if target.startswith(source + "/"):
            raise OSError("into itself")
        for file in self.find(source) if source != target else ():
            if os.path.lexists(new := target + file[len(source) :]):
                raise FileExistsError(new)
            self.makedirs(os.path.dirname(new), exist_ok=True)
            os.rename(file, new)


WRITES = ["pipe", "pipe", "pipe", "wb", "xb", "touch", "rm_file"]
MANY = ["rm", "cp", "cp", "mv", "mv", "mv", "get", "put"]
READS = ["cat", "ls", "find", "walk", "du", "exists", "isdir", "isfile"]


class Program:
    def __init__(self, seed, address, client, scratch):
        self.random, self.client, self.scratch = random.Random(seed), client, scratch
        self.names, self.prefix = [*self.random.sample(NAMES, 4), "r1", "r[1]"], f"{seed}/"
        if seed % 2:
            host, port = address.split(":")
            fs, top = fsspec.filesystem("aiordma", host=host, port=int(port)), f"/{seed}"
        else:
            fs, top = fsspec.filesystem("aiordma"), f"aiordma://{address}/{seed}"
        self.ours = Side(fs, top, scratch / "ours")
        local = Local(auto_mkdir=True)
        self.model = Side(local, scratch / "top", scratch / "here", hexadecimal, from_hexadecimal)
        client.put(self.prefix + "kept", b"")  # or the folder would go with its last file
        a, b, c, d, *_ = self.names
        fill(self.ours.local, {a: b"1", f"{b}/{c}": b"2", f"{b}/{d}/r1": b"3", f"{b}/r[1]": b"4"})
        self.state = self.our_state()

    def our_state(self):
        keys = self.client.list(self.prefix)
        there = {key.removeprefix(self.prefix): bytes(self.client.get(key)) for key in keys}
        for path in sorted(self.ours.local.rglob("*"), reverse=True):
            with suppress(OSError):
                path.rmdir()
        return there, contents(self.ours.local)

    def path(self, files):
        """Often one that exists, and not always tidy."""
        pick, parts = self.random, []
        if (files := sorted(files.keys() - {"kept"})) and pick.random() < 0.75:
            parts = pick.choice(files).split("/")
            parts = parts[: pick.randint(1, len(parts) + 1)]
        while not parts or pick.random() < 0.2:
            parts.append(pick.choice(self.names))
        path = "".join(pick.choice(["/"] * 12 + ["//", "/./"]) + part for part in parts)
        return path[1:] + "/" * (pick.random() < 0.15)

    def choose(self):
        pick, (there, here) = self.random, self.state
        call = pick.choice(pick.choice([WRITES, MANY, MANY, READS]))
        files = here if call == "put" else there
        source, target = self.path(files), self.path(here if call == "get" else there)
        if call in MANY and (form := pick.random()) < 0.25:
            source = f"{source}/{ALL}" if form < 0.15 else [source, self.path(files)]
        # A name that is not there is rightly a pattern, if it has a wildcard.
        wildcards = "*?" if call in ("rm", "mv") else "*?[" * (call in (*MANY, "cat"))
        for path in source if type(source) is list else [source.removesuffix("/" + ALL)]:
            name = os.path.normpath("/" + path).strip("/")
            exists = any(f"{file}/".startswith(name + "/") for file in files)
            is_folder = exists and name not in files
            if set(path) & set(wildcards) and not (is_folder if ALL in source[-1:] else exists):
                return self.choose()
        return call, source, target, pick.randbytes(pick.randint(1, 9)), pick.random() < 0.7

    def on_the_model(self, step):
        """The result or the error, and the files afterwards."""
        tops = self.model.top, self.model.local
        for top, files in zip(tops, self.state, strict=True):
            shutil.rmtree(top, ignore_errors=True)
            top.mkdir()
            fill(top, {hexadecimal(name): data for name, data in files.items()})
        try:
            result = self.model.run(*step)
        except (OSError, ValueError) as error:
            result = error
        return result, tuple({from_hexadecimal(n): d for n, d in contents(t).items()} for t in tops)

    def step(self):
        self.ours.local.mkdir(exist_ok=True)
        expected, files = self.on_the_model(step := self.choose())
        before, what = self.state, f"{step} on {self.state}"
        try:
            result = self.ours.run(*step)
        except (OSError, ValueError) as error:
            assert self.our_state() == before, f"{error!r} from {what}"
            is_needless = not isinstance(expected, Exception) and files != before
            assert isinstance(expected, Exception) or step[0] in MANY, f"{error!r} from {what}"
            return "needlessly refused" if is_needless else "refused"
        self.state = self.our_state()
        if isinstance(expected, Exception):  # such as for a copy onto itself, or a name given twice
            assert step[0] in MANY and self.state in (before, files), f"{expected!r} from {what}"
            return "refused"
        assert (result, self.state) == (expected, files), what
        return step[0] if self.state != before else "unchanged"

    def check_globs(self):
        fill(top := self.scratch / "plain", self.state[0])
        parts = ["*", "*", "**", "?*", "[a-r]*", "r[1]", *map(glob.escape, self.names)]
        for _ in range(8):
            pattern = "/".join(self.random.choices(parts, k=self.random.randint(1, 3)))
            pattern += "/" * (self.random.random() < 0.2)
            depth = self.random.choice([None, None, 1, 2])
            ours, plain = (
                side.names(side.fs.glob(side.there(pattern), maxdepth=depth))
                for side in (self.ours, Side(self.model.fs, top, None))
            )
            assert ours == plain, f"{pattern!r} to {depth} in {self.state[0]}"


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, SEEDS), marks=pytest.mark.long)], ids=["few", "many"]
)
@pytest.mark.parametrize("store", ["memory", "directory"])
def test_the_same_files_result_or_nothing_changes(tmp_path, store, seeds):
    outcomes = Counter()
    (folder := tmp_path / "store").mkdir()
    with served(folder if store == "directory" else None) as address, sync.connect(address) as conn:
        for seed in seeds:
            seed += 1000 * (store == "directory")
            (scratch := tmp_path / str(seed)).mkdir()
            program = Program(seed, address, sync.ObjectClient(conn), scratch)
            outcomes.update(program.step() for _ in range(50))
            program.check_globs()
            shutil.rmtree(scratch)
    assert outcomes.keys() >= {"refused", *MANY}, outcomes
    assert outcomes["needlessly refused"] < outcomes.total() / 25, outcomes
