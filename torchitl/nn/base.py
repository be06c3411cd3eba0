"""What all loss modules share."""

from torch import Tensor, nn

from torchitl.functional._sigma import Sigma, checked_sigma


class KernelLoss(nn.Module):
    """A loss with a bandwidth. A tensor `sigma` is a buffer, and an `nn.Parameter` is learned."""

    def _register_width(self, name: str, sigma: Sigma | None, optional: bool = False) -> None:
        if sigma is not None or not optional:
            sigma = checked_sigma(name, sigma)  # type: ignore[arg-type]
        if isinstance(sigma, Tensor) and not isinstance(sigma, nn.Parameter):
            self.register_buffer(name, sigma)
        else:
            setattr(self, name, sigma)

    def extra_repr(self) -> str:
        settings = {**vars(self), **self._buffers, **self._parameters}
        shown = (name for name in settings if not name.startswith("_") and name != "training")
        return ", ".join(
            f"{name}={value.tolist() if isinstance(value, Tensor) else value!r}"
            for name, value in ((name, settings[name]) for name in shown)
        )
