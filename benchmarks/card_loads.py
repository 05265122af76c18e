"""The settings and data that both benchmarks over the simulated card use."""

import random

import aiordma

from .card import Card

KIB, MIB = 1 << 10, 1 << 20
PAGES = 1024  # in one call of `write_pages`


def config(card: Card, queue_bytes: int) -> aiordma.Config:
    verbs = aiordma.VerbsConfig(binding="ibverbs", devices=card.names)
    return aiordma.Config(transports=("verbs",), queue_bytes=queue_bytes, verbs=verbs)


def slab(page_size: int) -> aiordma.Buffer:
    """Memory for either end of `scattered_pages`."""
    return aiordma.allocate(2 * PAGES * page_size)


def scattered_pages() -> list[tuple[int, int]]:
    """Every other page, shuffled. No two are neighbours at either end, so none can be merged."""
    shuffle, pages = random.Random(0), range(0, 2 * PAGES, 2)
    return list(zip(shuffle.sample(pages, PAGES), shuffle.sample(pages, PAGES), strict=True))
