"""The information that two images share, as a module."""

from torch import Tensor

from torchitl.distributed.exchange import gather
from torchitl.functional._reduction import Reduction, check_reduction
from torchitl.functional.image import ImageSettings, Range, image_mutual_information
from torchitl.nn.base import KernelLoss


class ImageMutualInformationLoss(KernelLoss):
    """The `functional.image_mutual_information` of two batches of images.

    Like `MutualInformationLoss`, it returns the information itself: **minimise its negative** to
    align the images. MONAI's loss has the opposite sign.

    Args:
        reduction: "mean" or "sum" over image pairs and channels, or "none".
        global_batch: In training, reduce over the pairs of all ranks. Each pair has its own
            histogram, so this changes DDP's mean gradient only if the ranks' batch sizes differ.

    Shape:
        x, y and the mask are (B, C, *spatial). The result is a scalar, or (B, C) under "none".

    Example:
        >>> x = torch.arange(64.0).reshape(1, 1, 8, 8)
        >>> -ImageMutualInformationLoss()(x, 1000 - 5 * x)
        tensor(-1.9535)
    """

    def __init__(
        self,
        *,
        bins: int = 32,
        normalized: bool = False,
        alpha: float = 1.0,
        intensity_range: Range | None = None,
        intensity_range_y: Range | None = None,
        reduction: Reduction = "mean",
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        check_reduction(reduction)
        if global_batch and reduction == "none":
            raise ValueError("global_batch reduces over all ranks, but got reduction='none'")
        self.bins, self.normalized, self.alpha, self.intensity_range, self.intensity_range_y = (
            ImageSettings.checked(bins, normalized, alpha, intensity_range, intensity_range_y)
        )
        self.reduction = reduction

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        values = image_mutual_information(
            x,
            y,
            mask,
            bins=self.bins,
            normalized=self.normalized,
            alpha=self.alpha,
            intensity_range=self.intensity_range,
            intensity_range_y=self.intensity_range_y,
        )
        if self.reduction == "none":
            return values
        if self._spans_ranks():
            values = gather(values)
        return values.mean() if self.reduction == "mean" else values.sum()
