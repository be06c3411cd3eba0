"""Python functions as operators that `torch.compile` does not look into."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator(
    name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any]
) -> None:
    """Define `torch.ops.torchitl.<name>`. `shapes` gives empty results like those of `run`."""
    # `torch.library.custom_op` would import the compiler on first call, which takes seconds.
    # A CUDA graph would replay only the path that `run` took first, with the numbers of that call.
    torch.library.define(f"torchitl::{name}", schema, tags=[torch.Tag.cudagraph_unsafe])
    torch.library.impl(f"torchitl::{name}", "default", run)
    torch.library.register_fake(f"torchitl::{name}", shapes)
