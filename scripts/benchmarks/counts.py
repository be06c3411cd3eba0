"""Count the launches, waits and bytes of value and gradient, beside the dense snippets.

python scripts/benchmarks/counts.py

It needs no card: meta tensors stand in for one. These are counts, not times. Their cost takes 6 µs
a launch, 3 TB/s or 50 TFLOP/s, whichever is longest, and 20 µs a wait. Work that is handed to
the CPU adds 2.5 ns a coordinate and 90 ns a sample, which is what the default width takes there.
"""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchitl
from torchitl._core import devices
from torchitl.kernels import backends

aten = torch.ops.aten
_FREE = ("empty", "_unsafe_view", "detach", "lift_fresh")
# What ordinary data would answer: no sum underflows, norms are small, and the grid is short.
_ANSWERS = {torch.bool: False, torch.int64: 600}


class Counts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int, int]] = []  # name, bytes, floating-point operations
        self.waits = self.uploads = self.largest = 0
        self.host_microseconds = 0.0
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            self.waits += 1
            return _ANSWERS.get(args[0].dtype, 1.0)
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.waits += 1
            samples = args[0].shape[: max(args[0].ndim - 1, 1)].numel()
            self.host_microseconds += 0.0025 * args[0].numel() + 0.09 * samples
            return torch.ones(args[0].shape)
        result = operator(*args, **kwargs)
        inputs, outputs = _tensors(args), _tensors(result)
        if not any(each.is_meta for each in outputs):
            return result
        self.dtypes |= {each.dtype for each in outputs}
        self.largest = max(self.largest, *(each.untyped_storage().nbytes() for each in outputs))
        self.uploads += any(each.is_cpu and (each.ndim or name == "_to_copy") for each in inputs)
        if not operator.is_view and not any(word in name for word in _FREE):
            if name in ("copy_", "fill_", "zero_") or "new_" in name or "_like" in name:
                inputs = inputs[1:]
            elif name == "gather":
                inputs = inputs[1:] + outputs
            flops = 2 * result.numel() * args[-1].shape[-2] if name.endswith("mm") else 0
            self.launches.append((name, sum(map(_bytes, inputs + outputs)), flops))
        return result

    @property
    def microseconds(self) -> float:
        on_device = sum(max(6, size / 3e6, flops / 5e7) for _, size, flops in self.launches)
        return on_device + 20 * (self.waits + self.uploads) + self.host_microseconds


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.element_size() * torch.Size(sizes).numel()


def count(
    step: Callable[[], Tensor], backend: str = "torch", float64: bool = True, captured: bool = False
) -> Counts:
    """Of a function of meta tensors, and its backward pass. `captured` is as in a CUDA graph."""
    counts = Counts()

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        return lambda *_, **__: counts.launches.append((kernel.fn.__name__, 0, 0))

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(devices, "_HAVE_FLOAT64", ("cpu", *["meta"] * float64))
        )
        stack.enter_context(
            mock.patch.object(devices, "_QUICK_TO_WAIT_FOR", ["meta"] * (not captured))
        )
        if backend == "triton":
            from torchitl.kernels.triton.backend import BACKEND

            served = {(backend, torch.device("meta")): BACKEND}
            stack.enter_context(mock.patch.dict(backends._serving, served))
            stack.enter_context(mock.patch("torchitl.kernels.triton.self_check.prove"))
            stack.enter_context(mock.patch("triton.runtime.KernelInterface.__getitem__", launcher))
        with torchitl.use_backend(backend), counts:
            value = step()
            (value.sum() if value.ndim else value).backward()
    return counts


def meta(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta", requires_grad=True)


def main() -> None:
    from snippets import MODULES, error_entropy
    from timing import print_header, print_row

    has_triton = importlib.util.find_spec("triton") is not None

    def row(labels: list[object], ours: Callable[[], Tensor], dense: Callable[[], Tensor]) -> None:
        in_torch, narrow, theirs = count(ours), count(ours, float64=False), count(dense)
        ratios = (f"{each.microseconds / theirs.microseconds:.2g}" for each in (in_torch, narrow))
        in_triton = len(count(ours, "triton").launches) if has_triton else ""
        print_row(
            [
                *labels,
                len(theirs.launches),
                in_triton,
                len(in_torch.launches),
                in_torch.waits,
                *ratios,
            ]
        )

    columns = "launches: dense", "triton", "torch", "waits", "cost over dense", "without float64"
    print("Targets for the cost: 1.5 for modules; 4 up to 1,024 errors, and 0.3 from 12,000.")
    print_header("module", "σ", "N", "d", *columns)
    for name, (module, snippet, sets) in MODULES.items():
        for sigma in ((), (1.0,)):
            for shape in [(32, 1), (256, 16), (200, 384), (2048, 64), (4096, 1), (4096, 2048)]:
                inputs = [meta(*shape) for _ in range(sets)]
                row(
                    [name, *(sigma or ["default"]), *shape],
                    lambda: module(*sigma)(*(each.detach().requires_grad_() for each in inputs)),  # noqa: B023
                    lambda: snippet(*inputs, *sigma),  # noqa: B023
                )
    print_header("errors", *columns)
    for size in (256, 1024, 12_000, 10**6):
        target = meta(size).detach()
        row(
            [size],
            lambda: torchitl.MEELoss()(meta(size), target),  # noqa: B023
            lambda: error_entropy(meta(size), target),  # noqa: B023
        )


if __name__ == "__main__":
    main()
