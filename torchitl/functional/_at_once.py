"""A measure's whole call as one operation, whose reference is the measure's own formula."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from torchitl.functional._shared_set import in_chunks
from torchitl.kernels.engine import Operation

Measure = TypeVar("Measure", bound=Callable[..., Tensor])

_FORMULAS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {}


def at_once(family: type) -> Callable[[Measure], Measure]:
    """Offer plain calls to the back end. `family` is a class of `kernels.operations.public`."""
    operation = _operation(family)

    def decorate(formula: Measure) -> Measure:
        name, signature = formula.__name__, inspect.signature(formula)
        _FORMULAS[name] = formula, tuple(signature.parameters)
        keywords = _keywords(signature)

        def measure(*arguments: Any, **options: Any) -> Tensor:
            if len(arguments) < len(keywords):
                required, allowed = keywords[len(arguments)]
                if required <= set(options) <= allowed:
                    call = family(*arguments, **options, name=name)
                    if call.is_plain():
                        value = operation(call, optional=True)
                    else:
                        value = in_chunks(operation, call)
                    if value is not None:
                        return value
            return formula(*arguments, **options)

        # `torch.compile` keeps only a few graphs per code object, so each measure needs its own.
        measure.__code__ = measure.__code__.replace(co_name=name, co_qualname=name)
        return functools.wraps(formula)(measure)  # type: ignore[return-value]

    return decorate


def _keywords(signature: inspect.Signature) -> list[tuple[set[str], set[str]]]:
    """For each number of positional arguments, the keywords that a call must and may have."""
    parameters = list(signature.parameters.values())
    positional = sum(each.kind != each.KEYWORD_ONLY for each in parameters)
    return [
        (
            {each.name for each in parameters[count:] if each.default is each.empty},
            {each.name for each in parameters[count:]},
        )
        for count in range(positional + 1)
    ]


@functools.cache
def _operation(family: Any) -> Operation[Any]:
    return Operation(family, reference=_by_formula, result=family.empty_result, per_set=_is_per_set)


def _by_formula(call: Any) -> Tensor:
    formula, parameters = _FORMULAS[call.name]
    return formula(**{name: getattr(call, name) for name in parameters})


def _is_per_set(call: Any) -> bool:
    """A width that the sets share gets the sum of their gradients."""
    widths = call.sigma, getattr(call, "sigma_y", None)
    shared = [isinstance(each, Tensor) and each.ndim < 3 for each in widths]
    return not (hasattr(call, "at") or any(shared))
