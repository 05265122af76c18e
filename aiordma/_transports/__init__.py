"""Transports. Each gives a `Link`; everything above them is written once."""
