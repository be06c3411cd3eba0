"""Checks on the options that the estimators share."""

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np

from torchitl._core.inputs import as_number

# Keeps our noise independent of data that was itself drawn from `default_rng(seed)`.
_SALT = 0x1A7E57


def as_integer(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int from `least` to `most`."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


def as_fewer_than(name: str, value: Any, samples: int) -> int:
    """`value` as a positive int that is less than the number of `samples`."""
    if (number := as_integer(name, value)) >= samples:
        raise ValueError(
            f"{name} must be less than the number of samples, got {name}={value} and N={samples}"
        )
    return number


def as_seed(seed: Any) -> int:
    """Checked at the door, so that a bad seed does not wait for data with ties."""
    return as_integer("seed", seed, least=0)


def as_fraction(name: str, value: Any) -> float:
    """`value` as a float strictly between 0 and 1."""
    if not 0 < (number := as_number(name, value)) < 1:
        raise ValueError(f"{name} must be strictly between 0 and 1, got {value!r}")
    return number


def check_choice(name: str, value: Any, *choices: object) -> None:
    """Refuse a `value` that is not among the `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def nats_per_unit(base: Any) -> float:
    """What to divide nats by, to have logarithms to `base`."""
    if not 1 < (number := as_number("base", base)) < math.inf:
        raise ValueError(f"base must be finite and greater than 1, got {base!r}")
    return math.log(number)


def generator(seed: int, stream: int = 0) -> np.random.Generator:
    """A private generator. Different streams of one seed are independent."""
    return np.random.default_rng([seed, stream, _SALT])


def require(module: str, package: str) -> ModuleType:
    """Import a module of the `estimators` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this estimator needs {package}: pip install 'torchitl[estimators]'"
        ) from error
