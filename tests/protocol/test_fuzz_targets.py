"""The fuzzer's targets on their seeds, and on seeded mutations of those."""

import random

import pytest

from ..fuzz import targets


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_a_parser_fails_only_as_it_promises(target):
    seeds, chance = targets.SEEDS[target], random.Random(0)
    for seed in seeds:
        target(seed)
    for _ in range(1500):
        data = bytearray(b"".join(chance.choices(seeds, k=chance.choice([1, 1, 4]))))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(
                [chance.randrange(4), chance.randrange(256)]
            )
        target(bytes(data))
