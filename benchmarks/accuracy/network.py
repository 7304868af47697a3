"""The one network of the study, and how it is trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.networks.nets import UNet
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.accuracy.cohorts import DataSet

Augment = Callable[[Mapping[str, Any]], Mapping[str, Any]]

RECIPE = {"channels": (16, 32, 64), "norm": "batch", "act": "relu", "batch": 2, "rate": 0.01}
_STRIDE = 4


class Segmenter(torch.nn.Module):
    """A MONAI U-Net in bfloat16 that takes scans of any shape."""

    def __init__(self, data: DataSet) -> None:
        super().__init__()
        self.least = data.window
        layers = {name: RECIPE[name] for name in ("channels", "norm", "act")}
        self.unet = UNet(3, 1, data.classes, strides=(2, 2), num_res_units=1, **layers)  # type: ignore[arg-type]
        self.unet.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        shape = images.shape[2:]
        padded = [-(-max(size, least) // _STRIDE) * _STRIDE for size, least in zip(shape, self.least, strict=True)]
        with torch.autocast("cpu", torch.bfloat16):
            scores = self.unet(window(images, padded).contiguous(memory_format=torch.channels_last_3d))
        return window(scores, shape).contiguous().float()


def window(values: Tensor, size: Sequence[int], places: Sequence[float] = (0.5, 0.5, 0.5)) -> Tensor:
    """The last three axes, cropped or padded with zeros. ``places`` is the share of that change at each start."""
    growth = np.subtract(size, values.shape[-3:])
    before = np.trunc(growth * np.asarray(places)).astype(int)
    return pad(values, np.stack([before, growth - before], 1)[::-1].ravel().tolist()) if growth.any() else values


def _loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy plus soft Dice over the batch, without the cost of one-hot labels."""
    logs, labels, classes = scores.flatten(2).log_softmax(1), labels.flatten(2), scores.shape[1]
    own = logs.gather(1, labels)
    overlap = torch.zeros(classes).index_add(0, labels.flatten(), own.exp().flatten())
    sizes = logs.exp().sum((0, 2)) + labels.flatten().bincount(minlength=classes)
    return 1 - (2 * overlap / (sizes + 1))[1:].mean() - own.mean()


def _relit(image: Tensor, rng: np.random.RandomState) -> Tensor:
    """The intensity augmentation that every arm gets: gamma, gain, offset and noise."""
    bent = (image - image.min()).pow(np.exp(rng.uniform(-0.3, 0.3)))
    bent = (bent - bent.mean()) / bent.std() * rng.uniform(0.9, 1.1) + rng.uniform(-0.1, 0.1)
    return bent + torch.randn_like(bent) * rng.uniform(0, 0.1)


def train(data: DataSet, scans: Sequence[Mapping[str, Any]], augment: Augment, seed: int) -> dict[str, Tensor]:
    """The weights after the data set's number of steps. Arms with one seed share their start and their scans' order."""
    torch.manual_seed(seed)
    network, rng = Segmenter(data), np.random.RandomState(seed)
    optimiser = torch.optim.AdamW(network.parameters(), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RECIPE["rate"], data.steps, pct_start=0.1)  # type: ignore[arg-type]

    def example() -> tuple[Tensor, Tensor]:
        sample = augment(scans[rng.randint(len(scans))])
        image, label = (sample[key].as_subclass(Tensor) for key in ("image", "label"))
        places = rng.uniform(0, 1, 3).tolist() if data.patches else [0.5] * 3
        return window(_relit(image, rng), data.window, places), window(label, data.window, places).long()

    for _ in range(data.steps):
        images, labels = map(torch.stack, zip(*(example() for _ in range(RECIPE["batch"])), strict=True))  # type: ignore[call-overload]
        optimiser.zero_grad()
        _loss(network(images), labels).backward()
        optimiser.step()
        schedule.step()
    return network.state_dict()
