"""Checking a callback's arguments, and finding the submodules that they name."""

import numbers
from collections.abc import Iterable
from typing import Any

from torch import nn

from torchitl.lightning._packages import Callback, Trainer

_MOST_NAMES_SHOWN = 30


def find_module(root: nn.Module, wanted: str | nn.Module, argument: str) -> tuple[str, nn.Module]:
    """A submodule and its name, given either. `torch.compile` does not change what names mean."""
    modules = dict(root.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if module is wanted or (name and wanted in (name, plain_name(name))):
            return name, module
    given = repr(wanted) if isinstance(wanted, str) else f"a {type(wanted).__name__}"
    raise ValueError(
        f"{argument} is {given}, which is no submodule of {type(root).__name__}; "
        f"choose from {_listed(name for name in modules if name)}"
    )


def find_loss(
    root: nn.Module, wanted: str | nn.Module | None, kinds: tuple[type, ...], callback: str
) -> nn.Module:
    """The module that is named, or else the only one of these kinds."""
    if wanted is not None:
        loss = find_module(root, wanted, f"{callback}'s loss")[1]
        return getattr(loss, "_orig_mod", loss)
    modules = dict(root.named_modules())
    found = [name for name, module in modules.items() if isinstance(module, kinds)]
    if len(found) > 1:
        raise ValueError(
            f"{callback} found several losses in {type(root).__name__}: {_listed(found)}; "
            "choose one with loss=<name>"
        )
    if not found:
        raise ValueError(
            f"{callback} found no torchitl loss that suits it in {type(root).__name__}; keep one "
            "as an attribute, as in self.loss = torchitl.MEELoss(), or name a loss module with "
            "loss=<name>"
        )
    return modules[found[0]]


def others_like(trainer: Trainer, callback: Callback, kind: type) -> list[Any]:
    """The Trainer's other callbacks of the same kind."""
    return [each for each in trainer.callbacks if isinstance(each, kind) and each is not callback]  # type: ignore[attr-defined]


class NamedByModules(Callback):
    """Its key in a checkpoint lists the submodules that it was given by name.

    One that was given as an object is listed only where the key would otherwise be another
    callback's too.
    """

    _kind: str
    _names: list[str] | None = None

    def _choices(self) -> list[str | nn.Module | None]:
        raise NotImplementedError

    @property
    def state_key(self) -> str:
        # The Trainer asks for distinct keys before there is a model in which to look up names.
        unresolved = [c if isinstance(c, str) else id(c) for c in self._choices() if c is not None]
        return f"{self._kind}{(unresolved if self._names is None else self._names) or ''}"

    def setup(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        self._names = self._given_names()
        others = others_like(trainer, self, NamedByModules)
        if any((o._kind, o._given_names()) == (self._kind, self._names) for o in others):
            chosen = [each for each in self._choices() if each is not None]
            self._names = [plain_name(find_module(pl_module, c, self._kind)[0]) for c in chosen]

    def _given_names(self) -> list[str]:
        return [choice for choice in self._choices() if isinstance(choice, str)]


def check_choice(argument: str, choice: object) -> None:
    if not isinstance(choice, (str, nn.Module, type(None))):
        raise TypeError(f"{argument} must be a submodule or its name, got {choice!r}")


def as_count(argument: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{argument} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{argument} must be at least 1, got {value}")
    return int(value)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compiled(root: nn.Module) -> bool:
    """Whether `torch.compile` was applied to the LightningModule or to a part of it."""
    marks = ("_compiler_ctx", "_orig_mod", "_compiled_call_impl")
    return any(
        getattr(module, mark, None) is not None for module in root.modules() for mark in marks
    )


def _listed(names: Iterable[str]) -> str:
    shown = list(dict.fromkeys(map(plain_name, names)))
    if len(shown) <= _MOST_NAMES_SHOWN:
        return str(shown)
    return f"{shown[:_MOST_NAMES_SHOWN]} and {len(shown) - _MOST_NAMES_SHOWN} more"
