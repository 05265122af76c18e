import numpy as np

from ..support.helpers import KIB, noise


def model(version, rows=64):
    first = np.frombuffer(noise(rows * 4 * KIB, version), "u2").reshape(rows, -1).copy()
    return {"w": first, "b": np.full(3, version, "f4"), "n": np.array(version), "e": np.empty(0)}


def blank(rows=64):
    return {name: np.zeros_like(array) for name, array in model(0, rows).items()}
