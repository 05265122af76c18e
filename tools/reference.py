"""Write docs/reference/ from the docstrings, and from the command line's help.

    python tools/reference.py [PAGE ...]
    python tools/reference.py --check

A page has a module's `__all__`, and then the classes that those calls only hand out. Docstrings are
in Google's style. A path such as docs/design.md#promises in one becomes a link. A class is shown
without its constructor if its docstring says "Get one from". If that begins "As `twin`", only the
members that differ need a docstring. A module's paragraphs about its private files are left out.

The package is read and not run, so the text does not depend on what is compiled or installed.
"""

import argparse
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import click
import griffe

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/reference"
ADD_ONS = "sync weights rpc objects fsspec pipeline streams telemetry dask ray vllm".split()  # noqa: SIM905
# Classes whose methods are for aiordma or a framework to call, and so are not shown.
OPAQUE = {"Backend", "Collector", "DirectoryStore", "MemoryStore", "Opening"}
# Classes whose methods a framework documents. Only those with a docstring are shown.
ADAPTERS = {"FileSystem"}
HEADER = "<!-- Written by tools/reference.py. Change the docstrings, and run that again. -->"
WIDTH = 88


def link(match: re.Match[str]) -> str:
    """Link a path under docs/, by the title of the section or page that it names."""
    page, anchor = ROOT / match[1], match[2] or ""
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text()) if page.exists() else ""
    for title in re.findall(r"(?m)^#+ (.*)", text):
        if anchor in ("", "#" + re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")):
            return f"[{title}]({os.path.relpath(page, FOLDER)}{anchor})"
    raise SystemExit(f"a docstring names {match[0]}, which does not exist")


def prose(text: str) -> str:
    text = re.sub(r"(?<!`)``([^`]+)``(?!`)", r"`\1`", text)
    return re.sub(r"\b(docs/[\w/-]+\.md)(#[\w-]+)?", link, text)


def bullets(title: str, items: dict[str, str]) -> Iterator[str]:
    lines = [f"- {name}: {' '.join(text.split())}".rstrip(": ") for name, text in items.items()]
    if lines:
        yield from (f"{title}:", "\n".join(lines))


def code(lines: list[str], language: str = "py") -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def sections(item: griffe.Object) -> list[griffe.DocstringSection]:
    return item.docstring.parse("google", warnings=False) if item.docstring else []


def described(item: griffe.Object) -> Iterator[str]:
    """The paragraphs of a docstring, but for its attributes."""
    for section in sections(item):
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionParameters):
            yield from bullets("Arguments", {f"`{p.name}`": p.description for p in section.value})
        elif isinstance(section, griffe.DocstringSectionRaises):
            yield from bullets(
                "Raises", {f"`{e.annotation}`": e.description for e in section.value}
            )
        elif isinstance(section, griffe.DocstringSectionReturns | griffe.DocstringSectionYields):
            yield f"{section.kind.value.title()}: {' '.join(r.description for r in section.value)}"
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            yield from (f"{section.title}:", section.value.description)
        elif not isinstance(section, griffe.DocstringSectionAttributes):
            raise SystemExit(f"{item.path}: a section of {section.kind.value} cannot be shown")


def shown(expression: object) -> str:
    """Without the names of private modules, and with the quotes that the source has."""
    return re.sub(r"\b(addons|_[a-z]+)\.", "", str(expression)).replace("'", '"')


def default_of(value: str | griffe.Expr, owner: griffe.Object) -> str:
    if isinstance(value, griffe.ExprCall):
        if str(value.function) == "_setting":
            return default_of(value.arguments[1], owner)
        for keyword in value.arguments:
            if isinstance(keyword, griffe.ExprKeyword) and keyword.name == "default_factory":
                return f"{keyword.value}()"
    if isinstance(value, griffe.ExprName):
        constant = owner.module.members.get(value.name)
        if isinstance(constant, griffe.Attribute) and constant.value is not None:
            return shown(constant.value)
    return shown(value)


def signature(name: str, item: griffe.Function | griffe.Attribute) -> str:
    if isinstance(item, griffe.Attribute):
        return f"{name}: {shown(item.annotation)}" if item.annotation else name
    if item.overloads and any(p.kind is griffe.ParameterKind.var_keyword for p in item.parameters):
        item = item.overloads[-1]  # which spells the keywords out
    kinds, words = griffe.ParameterKind, list[str]()
    for parameter in item.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is kinds.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        words.append(f"{stars}{parameter.name}: {shown(parameter.annotation)}")
        if parameter.default is not None and not stars:
            words[-1] += f" = {default_of(parameter.default, item)}"
    start = f"async {name}(" if "async" in item.labels else f"{name}("
    end = ")" if item.name == "__init__" else f") -> {shown(item.returns)}"
    if any(str(each.value) == "asynccontextmanager" for each in item.decorators):
        start, end = f"{name}(", end.replace("AsyncIterator", "AsyncContextManager")
    if len(line := start + ", ".join(words) + end) <= WIDTH:
        return line
    if len(line := "    " + ", ".join(words)) <= WIDTH:
        return "\n".join([start, line, end])
    return "\n".join([start, *(f"    {word}," for word in words), end])


def is_error(item: griffe.Object) -> bool:
    return isinstance(item, griffe.Class) and any(
        re.search(r"(Error|Exception)$", str(base)) for base in item.bases
    )


def is_call(item: griffe.Object) -> bool:
    return item.is_function or "property" in item.labels


def is_as_its_twin(item: griffe.Object) -> bool:
    return not item.docstring or bool(re.fullmatch(r"As `[\w.]+`\.", item.docstring.value))


class Reference:
    """The pages of the package's modules. Each public class is described on only one of them."""

    def __init__(self) -> None:
        loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
        self.package = loader.load("aiordma")
        self.modules = {"aiordma": self.package} | {name: self.package[name] for name in ADD_ONS}
        self.exported = {
            page: [self.definition(module[str(name)]) for name in module.exports or ()]
            for page, module in self.modules.items()
        }
        self.public = {item.path for items in self.exported.values() for item in items}
        self.undocumented: list[str] = []
        self._seen = set(self.public)

    @staticmethod
    def definition(item: griffe.Object | griffe.Alias) -> griffe.Object:
        return item.final_target if isinstance(item, griffe.Alias) else item

    def members(self, item: griffe.Class) -> dict[str, griffe.Object]:
        """With those of its private base classes, which have no entry of their own."""
        private_bases = [base for base in item.mro() if base.path not in self.public]
        return {
            name: self.definition(member)
            for owner in [*reversed(private_bases), item]
            for name, member in owner.members.items()
            if not name.startswith("_") and item.name not in OPAQUE
            if item.name not in ADAPTERS or member.docstring
        }

    def handed_out(self, item: griffe.Object) -> Iterator[griffe.Class]:
        """The classes with no public name that `item` gives to the program, at any depth."""
        if isinstance(item, griffe.Class):
            for member in self.members(item).values():
                if is_call(member) or self.is_field(item, member):
                    yield from self.handed_out(member)
            return
        result = getattr(item, "returns", None) or getattr(item, "annotation", None)
        for part in result.iterate(flat=True) if isinstance(result, griffe.Expr) else ():
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("aiordma."):
                found = self.definition(self.package[part.canonical_path.partition(".")[2]])
                if isinstance(found, griffe.Class) and found.path not in self._seen:
                    self._seen.add(found.path)
                    yield found
                    yield from self.handed_out(found)

    @staticmethod
    def is_field(item: griffe.Class, member: griffe.Object) -> bool:
        """A record's fields are all public, and another class's only if its docstring has them."""
        bases = [str(base) for owner in [item, *item.mro()] for base in owner.bases]
        is_record = "dataclass" in item.labels or {"msgspec.Struct", "NamedTuple"} & set(bases)
        return member.is_attribute and not is_call(member) and bool(is_record)

    def fields(self, item: griffe.Class, *, with_defaults: bool) -> Iterator[str]:
        members = self.members(item)
        texts = {
            attribute.name: attribute.description
            for owner in [item, *item.mro()]
            if owner is item or owner.path not in self.public
            for section in sections(owner)
            if isinstance(section, griffe.DocstringSectionAttributes)
            for attribute in section.value
        }
        names = [name for name, member in members.items() if self.is_field(item, member)]
        listed = {}
        for name in dict.fromkeys(
            [*(n for n in names if members[n].parent is item), *names, *texts]
        ):
            label = name
            if name in names and isinstance(field := members[name], griffe.Attribute):
                label = signature(name, field)
                if with_defaults and field.value is not None:
                    label += f" = {default_of(field.value, field)}"
            listed[f"`{label}`"] = texts.get(name, "")
        yield from bullets("Attributes", listed)

    def call(self, name: str, item: griffe.Object, level: str) -> Iterator[str]:
        assert isinstance(item, griffe.Function | griffe.Attribute)
        if not item.docstring:
            self.undocumented.append(item.path)
        yield from (f"{level} {name}", code([signature(item.name, item)]), *described(item))

    def class_(self, item: griffe.Class) -> Iterator[str]:
        if not item.docstring:
            self.undocumented.append(item.path)
        text = " ".join(item.docstring.value.split()) if item.docstring else ""
        is_made = item.path in self.public and "Get one from" not in text
        yield f"## {item.name}"
        init = item.all_members.get("__init__") if is_made and not is_error(item) else None
        if init is not None and isinstance(made := self.definition(init), griffe.Function):
            yield code([signature(item.name, made)])
            yield from described(made)
        yield from described(item)
        if is_error(item):
            *others, last = (f"`{base}`" for base in item.bases)
            yield f"It derives from {', '.join(others)}{' and ' * bool(others)}{last}."
        yield from self.fields(item, with_defaults=is_made)
        calls = {name: member for name, member in self.members(item).items() if is_call(member)}
        plain = [name for name in calls if text.startswith("As `") and is_as_its_twin(calls[name])]
        if plain:
            yield code([signature(name, calls[name]) for name in plain])  # type: ignore[arg-type]
        for name, member in calls.items():
            if name not in plain:
                yield from self.call(f"{item.name}.{name}", member, "###")

    def page(self, name: str) -> Iterator[str]:
        module, exported = self.modules[name], self.exported[name]
        functions = [item for item in exported if item.is_function]
        classes = [item for item in exported if item.is_class and not is_error(item)]
        received = [found for item in exported for found in self.handed_out(item)]
        errors = [item for item in exported if is_error(item)]
        groups = {"Functions": functions, "Classes": classes, "Results": received, "Errors": errors}
        yield f"# {module.path}"
        for paragraph in "\n\n".join(described(module)).split("\n\n"):
            if not re.search(r"`_\w", paragraph):
                yield paragraph
        if len(exported) > 1:
            links = {
                title: ", ".join(f"[`{item.name}`](#{item.name.lower()})" for item in items)
                for title, items in groups.items()
                if items
            }
            yield from bullets("On this page", links)
        for item in [*functions, *classes, *received, *errors]:
            is_class = isinstance(item, griffe.Class)
            yield from self.class_(item) if is_class else self.call(item.name, item, "##")  # type: ignore[arg-type]


class AllButTheCommands:
    """An importer of blanks for the package outside `cli`, which cannot run until it is built."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] != "aiordma" or parts[1:2] == ["cli"]:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__path__=[str(ROOT / "aiordma")], __getattr__=lambda _: MagicMock())


def command_page(command: click.Command, path: str, undocumented: list[str]) -> Iterator[str]:
    """From click's own records, since the layout of its help changes between releases."""
    context, usage, options = click.Context(command), [path], {}
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            names = ", ".join(sorted(parameter.opts + parameter.secondary_opts, key=len))
            value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"  # type: ignore[union-attr]
            default = None if parameter.is_flag else parameter.to_info_dict()["default"]
            text = parameter.help or ""
            options[f"`{names}{value}`"] = (
                f"{text} The default is `{default}`." if default else text
            )
        else:
            name = parameter.metavar or str(parameter.name).upper()
            name = name if parameter.required or "[" in name else f"[{name}]"
            usage.append(name + "..." * (parameter.nargs < 0 and "..." not in name))
    if options:
        usage.insert(1, "[OPTIONS]")
    if not command.help:
        undocumented.append(path)
    yield "# The command line" if path == "aiordma" else f"## {path}"
    yield code([" ".join(usage) + " COMMAND" * isinstance(command, click.Group)], "text")
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        first, *lines = map(str.strip, paragraph.split("\n"))
        yield code(lines, "text") if first == "\b" else paragraph  # click's mark for "as it is"
    yield from bullets("Options", options)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            inner = command.get_command(context, name)
            assert inner is not None
            yield from command_page(inner, f"{path} {name}", undocumented)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", metavar="PAGE", help="such as rpc; by default, all")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    arguments = parser.parse_args()
    sys.meta_path.insert(0, AllButTheCommands())
    commands = importlib.import_module("aiordma.cli.main").main
    reference, problems = Reference(), list[str]()
    pages = {name: reference.page(name) for name in reference.modules}
    pages["commands"] = command_page(commands, "aiordma", reference.undocumented)
    if unknown := set(arguments.pages) - set(pages):
        parser.error(f"there is no page {unknown.pop()}; there are {', '.join(pages)}")
    for name, paragraphs in pages.items():
        reference.undocumented.clear()
        text = "\n\n".join([HEADER, *paragraphs]) + "\n"  # of each, since later pages depend on it
        if name in (arguments.pages or pages):
            problems += [f"{path} has no docstring" for path in reference.undocumented]
            file, text = FOLDER / f"{name}.md", prose(text)
            if not arguments.check:
                file.write_text(text)
            elif not file.exists() or file.read_text() != text:
                problems.append(f"{file.relative_to(ROOT)} is stale; run tools/reference.py")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
