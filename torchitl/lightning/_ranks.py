"""Agreement between a Trainer's processes."""

from typing import TypeVar

from torchitl.distributed import gather_objects
from torchitl.lightning._packages import Trainer

T = TypeVar("T")


def from_all_ranks(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value. A one-device Trainer stays alone, even inside a process group."""
    return gather_objects(value) if trainer.world_size > 1 else [value]
