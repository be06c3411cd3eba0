"""A loss as plain data, so that a checkpoint that names it still opens with `weights_only=True`."""

import inspect
from typing import Any

from torch import Tensor, nn

import torchitl.nn

_LIBRARIES = {"torchitl": torchitl.nn, "torch.nn": nn}
_PLAIN = (type(None), bool, int, float, str, Tensor)


def record_loss(loss: nn.Module) -> dict[str, Any]:
    """Its class's name; and its arguments, if they are enough to build it again."""
    kind = type(loss)
    for library, classes in _LIBRARIES.items():
        if getattr(classes, kind.__name__, None) is kind and kind.__name__.endswith("Loss"):
            names = [name for name in inspect.signature(kind).parameters if hasattr(loss, name)]
            arguments = {name: getattr(loss, name) for name in names}
            if isinstance(arguments.get("sigma"), Tensor) and "sigma" not in loss.state_dict():
                arguments["sigma"] = arguments["sigma"].item()  # annealed under compilation
            if all(type(value) in (*_PLAIN, nn.Parameter) for value in arguments.values()):
                return {"library": library, "name": kind.__name__, "arguments": arguments}
    return {"name": kind.__name__}


def rebuild_loss(record: dict[str, Any]) -> nn.Module:
    name = record["name"]
    if record.get("library") not in _LIBRARIES or not name.endswith("Loss"):
        raise ValueError(
            f"the checkpoint was trained with a {name} that it cannot rebuild; "
            "pass it as load_from_checkpoint(path, model=..., loss=...)"
        )
    return getattr(_LIBRARIES[record["library"]], name)(**record["arguments"])
