"""Base classes that are at home in both `pytorch_lightning` and `lightning.pytorch`.

The two packages hold the same code, but a Trainer of one refuses the classes of the other.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero


def _import_packages() -> list[ModuleType]:
    """Each package, on import, routes the other's messages to its own logger. That is undone."""
    chosen = any(name in sys.modules for name in ("pytorch_lightning", "lightning.pytorch"))
    users_logger = rank_zero.log
    both = importlib.util.find_spec("lightning") and importlib.util.find_spec("lightning.pytorch")
    others = [importlib.import_module("lightning.pytorch")] if both else []
    packages = [importlib.import_module("pytorch_lightning"), *others]
    if chosen:
        rank_zero.log = users_logger
    return packages


PACKAGES = _import_packages()


class _DefaultHook:
    """A hook as the attached Trainer's own package defines it.

    A Trainer compares code to see whether a hook is overridden. It would take the other package's
    `val_dataloader` for the user's, and call it.
    """

    def __init__(self, versions: list[Callable[..., Any]]) -> None:
        self.versions = versions

    def __get__(self, instance: object, owner: type) -> Any:
        attributes = getattr(instance, "__dict__", {})
        trainer = attributes.get("_trainer", attributes.get("trainer"))  # module, or DataModule
        in_last_package = isinstance(trainer, PACKAGES[-1].Trainer)
        return self.versions[-1 if in_last_package else 0].__get__(instance, owner)


def _in_every_package(name: str) -> type:
    bases = tuple(getattr(package, name) for package in PACKAGES)
    namespace: dict[str, Any] = {"__module__": __name__}
    for hook in dir(bases[0]):
        versions = [inspect.getattr_static(base, hook, None) for base in bases]
        is_public_method = not hook.startswith("_") and all(map(inspect.isfunction, versions))
        if is_public_method and versions[0].__code__ != versions[-1].__code__:
            namespace[hook] = _DefaultHook(versions)
    return type(name, bases, namespace)


if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
else:
    Trainer = PACKAGES[0].Trainer  # for annotations
    Callback = _in_every_package("Callback")
    LightningDataModule = _in_every_package("LightningDataModule")
    LightningModule = _in_every_package("LightningModule")

__all__ = ["PACKAGES", "Callback", "LightningDataModule", "LightningModule", "Trainer"]
