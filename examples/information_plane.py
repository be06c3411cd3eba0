"""Watch a classifier's layers in the information plane while it learns handwritten digits.

The deeper a layer, the less it keeps of the image and the more of what is left is about the digit.
The data is scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchitl import plot
from torchitl.lightning import InformationPlane


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(64, 24), nn.Tanh())
        self.third = nn.Sequential(nn.Linear(24, 8), nn.Tanh())
        self.logits = nn.Linear(8, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.third(self.second(self.first(images))))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


torch.manual_seed(0)
pixels, digits = (torch.tensor(each) for each in load_digits(return_X_y=True))
images = pixels.float() / 16
train, test = torch.randperm(len(digits)).tensor_split([1408])

# In a fixed order each epoch scores the same samples, so the paths show learning and not chance.
loader = DataLoader(TensorDataset(images[train], digits[train]), batch_size=64)
classifier, plane = Classifier(), InformationPlane(["first", "second", "third"], max_samples=256)
pl.Trainer(
    accelerator="cpu",
    max_epochs=50,
    callbacks=plane,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(classifier, loader)

accuracy = (classifier(images[test]).argmax(1) == digits[test]).float().mean()
print(f"Test accuracy: {accuracy:.1%}")
for name, path in plane.history.items():
    kept, useful = path["input_information"][-1], path["target_information"][-1]
    print(f"{name:>6}: {kept:.2f} nats about the image, {useful:.2f} about the digit")

plot.information_plane(plane.history).set_title("A classifier of digits, over 50 epochs")
Path("outputs").mkdir(exist_ok=True)
plt.savefig("outputs/information_plane.png", dpi=100)
