"""Classes with fields arrive with the values that were sent, or not at all."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import numpy as np
import pytest
from numpy.typing import NDArray

import aiordma
from aiordma._base.stand_ins import stand_in_for

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.transports("shm"),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

T = TypeVar("T")
SERIALS = itertools.count()


class Wrap(msgspec.Struct, Generic[T], tag=True, rename="upper"):
    inner: T
    note: str = "none"


class Other(msgspec.Struct, tag=True):
    pass


class Packed(msgspec.Struct, Generic[T], array_like=True):
    inner: T


@dataclass
class Held(Generic[T]):
    inner: T
    more: list[int] = field(default_factory=list)


class Row(NamedTuple, Generic[T]):
    inner: T
    number: int = 7


class Keyed(TypedDict, Generic[T]):
    inner: T
    absent: NotRequired[T]


def nestings(value, kind):
    """The value at each sort of place, with the type of the whole."""

    class Derived(Wrap[list[kind]]):
        pass

    return [
        (value, kind),
        (value, kind | None),
        ([value], Annotated[list[NewType("New", kind)], msgspec.Meta(max_length=1)]),
        ({"key": (1, value)}, dict[str, tuple[int, kind]]),
        ((value,), tuple[kind, ...]),
        (Wrap(value), Wrap[kind] | Other),
        (Derived([value]), Derived),
        (Packed(value), Packed[kind]),
        (Held(value), Held[kind]),
        ([Row(value)], list[Row[kind]]),
        ({"inner": value}, Keyed[kind]),
    ]


@dataclass(frozen=True)
class Scaled:
    level: float

    def __post_init__(self):
        object.__setattr__(self, "level", self.level / 255)


@attrs.define
class ScaledByAttrs:
    level: float = attrs.field(validator=attrs.validators.ge(0))

    def __attrs_post_init__(self):
        self.level /= 255


@dataclass
class Tree:
    children: "list[Tree]"
    serial: int = field(init=False)

    def __post_init__(self):
        self.serial = next(SERIALS)


@pytest.mark.parametrize("value", [Scaled(51), ScaledByAttrs(51), Tree([Tree([])])], ids=type)
async def test_post_init_does_not_change_a_field_again(carry, value):
    for item, kind in nestings(value, type(value)):
        got = await carry(item, kind)
        assert got == item and type(got) is type(item)


async def test_post_init_leaves_the_members_of_a_set_as_they_were(carry):
    sent = {Scaled(1), Scaled(2)}
    assert await carry(sent, set[Scaled]) == sent


@dataclass
class Checked:
    pixels: NDArray[np.float32]
    tags: Any = ()

    def __post_init__(self):
        if not len(self.pixels):
            raise ValueError("no pixels")
        self.tags, self.flat = tuple(self.tags), self.pixels.reshape(-1)


async def test_post_init_still_checks_and_completes_the_value(carry):
    got = await carry(sent := Checked(np.ones((2, 2), "f4"), ["a"]), Checked)
    got.flat[0] = got.pixels[1, 1] = 5
    assert (got.tags, got.pixels.tolist()) == (("a",), [[5, 1], [1, 5]])
    for sent.pixels, cause in ((np.ones(0, "f4"), "no pixels"), (np.ones(1), "of float32")):
        with pytest.raises(aiordma.MessageError, match=cause):
            await carry(sent, Checked)
    (negative := ScaledByAttrs(0)).__setstate__({"level": -1.0})
    with pytest.raises(aiordma.MessageError, match="must be >= 0"):
        await carry(negative, ScaledByAttrs)


def with_post_init(step):
    return dataclasses.make_dataclass("Sample", [("x", Any)], namespace={"__post_init__": step})


def divide(self):
    self.x = self.x / 255


def divide_in_place(self):
    self.x /= 255


async def test_arrays_and_tensors_are_not_scaled_twice(carry):
    torch = pytest.importorskip("torch")
    for full, size in itertools.product((np.full, torch.full), (3, 100_000)):
        cls = with_post_init(divide)
        assert (await carry(cls(full((size,), 510.0)), cls)).x.tolist() == [2] * size
        cls = with_post_init(divide_in_place)
        with pytest.raises(aiordma.MessageError, match=r"making a Sample changes .* in place"):
            await carry(cls(full((size,), 510.0)), cls)


class Gauge:
    """Only hooks can carry it."""

    def __init__(self, level):
        self.level = level


@dataclass
class Gauged:
    gauge: Gauge

    def __post_init__(self):
        self.gauge.level /= 2


async def test_a_change_in_place_is_noticed_by_whatever_route(carry):
    torch = pytest.importorskip("torch")
    for step, value in (
        (lambda self: self.x.data.div_(2), torch.ones(3)),
        (lambda self: self.x.numpy().__imul__(2), torch.ones(3)),
        (lambda self: torch.from_numpy(self.x)[77_777].add_(1), np.ones(100_000)),
    ):
        cls = with_post_init(step)
        with pytest.raises(aiordma.MessageError, match="in place"):
            await carry(cls(value), cls)
    hooks = {"enc_hook": vars, "dec_hook": lambda cls, fields: cls(**fields)}
    with pytest.raises(aiordma.MessageError, match="in place"):
        await carry(Gauged(Gauge(8)), Gauged, **hooks)


@pytest.mark.filterwarnings("error")
async def test_a_step_in_place_that_changes_nothing_passes(carry):
    torch = pytest.importorskip("torch")
    for step, value in (
        (lambda self: self.x.clamp_(0, 1), torch.full((2,), 7.0)),
        (lambda self: np.nan_to_num(self.x, copy=False, nan=1), np.array([1, np.nan])),
        (lambda self: setattr(self, "tensor", torch.from_numpy(self.x)), np.ones(2)),
    ):
        cls = with_post_init(step)
        assert (await carry(cls(value), cls)).x.tolist() == [1, 1]
    padded = np.full(32, 255, "u1").view(np.dtype("u1, i8", align=True))
    cls = with_post_init(lambda self: vars(self).update(x=self.x.copy(), count=len(self.x)))
    (sent := cls(padded)).x = padded
    assert (await carry(sent, cls)).x.tolist() == [(255, -1)] * 2
    cls = with_post_init(lambda self: self.x.setflags(write=False))
    assert not (await carry(cls(np.ones(2)), cls)).x.flags.writeable


def extend(values):
    values.append(0)


STEPS = (extend,)


@pytest.mark.parametrize(
    "body",
    [
        "self.x = [*self.x, 0]",
        "self.x += [0]",
        "x = self.x; x *= 2",
        "self.x[0] = self.x[0] + 1",
        "self.x[:0] = [0]",
        "del self.x[0]",
        "extend(self.x)",
        "STEPS[0](self.x)",
        "any(x.pop() for x in [self.x])",
        "self.grow()",
        "self.grown",
        "self.other = 1",
        "setattr(self, 'x', self.x[1:])",
        "self.__dict__['x'] = self.x[1:]",
        "import operator; operator.iadd(self.x, [0])",
    ],
)
async def test_no_way_to_change_a_field_is_taken_for_a_mere_check(carry, body):
    def grow(self, *_):
        self.x = [*self.x, 0]

    exec(f"def __post_init__(self): {body}", globals(), members := {})
    members |= {"grow": grow, "grown": property(grow), "other": property(None, grow)}
    sent = dataclasses.make_dataclass("Sample", [("x", list[int])], namespace=members)([1, 2, 3])
    try:
        assert await carry(sent, type(sent)) == sent
    except aiordma.MessageError as error:
        assert "in place" in str(error)


@dataclass
class OnlyChecked:
    pixels: np.ndarray
    labels: list[int]

    def __post_init__(self):
        if not isinstance(self.pixels, np.ndarray) or self.pixels.dtype != np.float32:
            raise TypeError("not pixels")
        self.count = len(self.labels)
        self.check_labels()

    def check_labels(self):
        if self.pixels.shape[0] != self.count or not all(0 <= x < 10 for x in self.labels):
            raise ValueError(f"{self.labels!r} do not fit")


async def test_a_post_init_that_only_checks_is_not_watched(carry):
    assert stand_in_for(OnlyChecked) is None, "which would make each message several times slower"
    sent = OnlyChecked(np.ones(1, "f4"), [3])
    assert (await carry(sent, OnlyChecked)).count == 1
    sent.labels = [11]
    with pytest.raises(aiordma.MessageError, match="do not fit"):
        await carry(sent, OnlyChecked)


@dataclass
class Halved:
    x: float = property(lambda self: self._x, lambda self, x: setattr(self, "_x", x / 2))


async def test_a_change_that_cannot_be_undone_is_refused(carry):
    appends = with_post_init(lambda self: self.x.append("end"))
    derives = with_post_init(lambda self: vars(self).update(x=self.x / 2, was=self.x))
    for item, cause in (
        (appends([]), "in place"),
        (derives(1), "'was' too"),
        (Halved(1), "is set"),
    ):
        with pytest.raises(aiordma.MessageError, match=cause):
            await carry(item, type(item))


class Doubled(msgspec.Struct):
    number: int
    scaled: Scaled

    def __post_init__(self):
        self.number *= 2


async def test_a_struct_keeps_msgspecs_rule(carry):
    got = await carry(Doubled(1, Scaled(51)), Doubled)
    assert (got.number, got.scaled) == (4, Scaled(51))


@dataclass
class Point:
    x: int

    @functools.cached_property
    def double(self):
        return 2 * self.x


@dataclass
class Point3(Point):
    z: int = field(init=False, default=3)


class Undeclared(Point):
    def __init__(self, x):
        self.x, self.z = x, 3


@dataclass(slots=True)
class Natural:
    x: int

    def __post_init__(self):
        if self.x < 0:
            raise ValueError("negative")


class Slotted(Natural):
    __slots__ = ("z",)

    def __init__(self, x):
        self.x, self.z = x, 3


class Spot(msgspec.Struct, omit_defaults=True):
    x: int = 0


class Spot3(Spot):
    z: int = 3


class Shifted(Spot):
    x: int = 1


class Tight(msgspec.Struct, array_like=True):
    x: int


class Tight3(Tight):
    z: int


@attrs.define
class Dot:
    x: int


@attrs.define
class Dot3(Dot):
    z: int


class Place(TypedDict):
    x: int


class Pair(NamedTuple):
    x: int


class Pair3(Pair):
    def __init__(self, x):
        self.z = 3


@pytest.mark.parametrize(
    ("value", "kind", "lost"),
    [
        (Point3(1), Point, "field 'z'"),
        (Undeclared(1), Point, "attribute 'z'"),
        (Slotted(1), Natural, "attribute 'z'"),
        (Spot3(1, 2), Spot, "field 'z'"),
        (Shifted(), Spot, "default for 'x'"),
        (Tight3(1, 2), Tight, "field 'z'"),
        (Dot3(1, 2), Dot, "field 'z'"),
        ({"x": 1, "z": 3}, Place, "key 'z'"),
        (Pair3(1), Pair, "attribute 'z'"),
    ],
)
async def test_a_field_that_the_type_lacks_is_not_dropped(carry, value, kind, lost):
    for item, whole in nestings(value, kind):
        with pytest.raises(aiordma.MessageError, match=f"lose its {lost}, which {kind.__name__}"):
            await carry(item, whole)


async def test_a_good_value_does_not_vouch_for_the_next_of_its_class(carry):
    for (good, kind), (bad, _) in zip(
        nestings(Point(1), Point), nestings(Point3(1), Point), strict=True
    ):
        if type(good) is type(bad):
            with pytest.raises(aiordma.MessageError, match=r"'z'.* - at `\$\[1\]"):
                await carry([good, bad], list[kind])


async def test_a_dict_that_stands_for_a_tagged_struct_loses_no_key(carry):
    kind = Wrap[int] | Other
    assert await carry({"type": "Wrap", "INNER": 1}, kind) == Wrap(1)
    with pytest.raises(aiordma.MessageError, match="lose its key 'INNER', which Other"):
        await carry({"type": "Other", "INNER": 1}, kind)


class Roomy(msgspec.Struct, dict=True, weakref=True):
    first: Any


class Roomier(Roomy):
    second: Any


async def test_each_field_of_a_struct_with_a_dict_and_weak_references_is_looked_over(carry):
    (reordered := OrderedDict(a=1, b=2)).move_to_end("a")
    for sent in (Roomier(reordered, {}), Roomier({}, reordered)):
        sent.cache, _reference = object(), weakref.ref(sent)
        got = await carry(sent, Roomier)
        assert [*got.first, *got.second] == ["b", "a"]


async def test_a_refusal_names_the_place_of_the_extra_field(carry):
    for inner in (Point3(1), {"x": 1, "z": 3}, Dot3(1, 3)):
        with pytest.raises(aiordma.MessageError, match=r"'z'.* - at `\$.inner\[1\]`"):
            await carry(Held([Point(1), inner]), Held[list[Point]])


async def test_a_subclass_that_adds_no_field_passes(carry):
    sent = type("Polite", (Point,), {"greet": print})(2)
    assert sent.double == 4 and await carry([sent], list[Point]) == [Point(2)]


async def test_one_side_may_add_a_field_before_the_other(pair):
    await pair[0].queue("q", Spot3).send(Spot3(1, 2))
    assert await pair[1].queue("q", Spot).recv() == Spot(1)


@attrs.define
class Account:
    _balance: int = 0
    _changes: int = attrs.field(init=False, default=0)


async def test_private_fields_of_an_attrs_class_arrive(carry):
    (sent := Account(5))._changes = 2
    for item, kind in nestings(sent, Account):
        assert await carry(item, kind) == item


async def test_an_ordered_dict_keeps_its_order(carry):
    sent = OrderedDict(a=1, b=2, c=3)
    sent.move_to_end("a")
    for inner in (dict[str, int], Any):
        for item, kind in nestings(sent, inner):
            got = await carry(item, kind)
            assert got == item and "{'b': 2, 'c': 3, 'a': 1}" in repr(got)
    assert list(await carry(1j, Any, enc_hook=lambda _: sent)) == list(sent) == ["b", "c", "a"]


async def test_a_list_that_shrinks_while_it_is_checked_crashes_nothing(pair):
    @dataclass
    class Point:
        x: int

    @dataclass
    class Box:
        point: Point

    class Shrinking(Box):
        @property
        def point(self):
            if next(reads) == turn:
                boxes.clear()
            return Point(1)

        @point.setter
        def point(self, _):
            pass

    for turn in (0, 1):  # noqa: B007 (the survey reads the field first, and then the rules do)
        reads, boxes = itertools.count(), [Shrinking(Point(1)), Box(Point(2))]
        with contextlib.suppress(aiordma.MessageError):
            await pair[0].queue("boxes", tuple[Box, Box]).send(boxes)
        assert not boxes and pair[0].is_connected
