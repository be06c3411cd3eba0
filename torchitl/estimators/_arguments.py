"""Checks on the options that the estimators share."""

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np

# Keeps our noise independent of data that was itself drawn from `default_rng(seed)`.
_SALT = 0x1A7E57


def real(value: Any, name: str) -> float:
    """`value` as a float, be it a Python number, a NumPy scalar or a tensor of one element."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def whole(value: Any, name: str, *, least: int = 1, samples: int | None = None) -> int:
    """`value` as an int of at least `least`, and smaller than the number of `samples`."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    if samples is not None and value >= samples:
        raise ValueError(
            f"{name} must be less than the number of samples, got {name}={value} and N={samples}"
        )
    return int(value)


def fraction(value: Any, name: str) -> float:
    """`value` as a float strictly between 0 and 1."""
    if not 0 < (number := real(value, name)) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value!r}")
    return number


def renyi_order(alpha: Any) -> float:
    """`alpha` as a float in [0, inf]."""
    if not (number := real(alpha, "alpha")) >= 0:
        raise ValueError(f"alpha must be between 0 and inf, got {alpha!r}")
    return number


def one_of(value: Any, name: str, *choices: object) -> None:
    """Refuse a `value` that is not among the `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def nats_per_unit(base: Any) -> float:
    """What to divide nats by, to have logarithms to `base`."""
    if not 1 < (number := real(base, "base")) < math.inf:
        raise ValueError(f"base must be finite and greater than 1, got {base!r}")
    return math.log(number)


def generator(seed: int, stream: int = 0) -> np.random.Generator:
    """A private generator. Different streams of one seed are independent."""
    return np.random.default_rng([whole(seed, "seed", least=0), stream, _SALT])


def require(module: str, package: str) -> ModuleType:
    """Import a module of the `estimators` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this estimator needs {package}: pip install 'torchitl[estimators]'"
        ) from error
