"""How joint learning alternates, and how it augments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from monai_geoaug.augment.affine_ranges import AffineRanges, Range
from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.checks import check_numbers
from monai_geoaug.models import Model, RandomGeodesics
from monai_geoaug.models.mgaug.settings import MOST_STEPS

_PADDINGS = "border", "zeros", "reflection"


@dataclass(frozen=True, kw_only=True)
class JointSettings:
    """The network takes ``network_steps`` steps, the augmenter ``augmenter_steps``, and so on in turn.

    Attributes:
        batch_size: samples a step, for both.
        network_steps: the length of the network's turn.
        augmenter_steps: the length of the augmenter's. Zero trains the network with the model as it is.
        learning_rate: the augmenter's.
        task_weight: gamma of equation 15 or tau of equation 16, against the bound in nats a scan.
        adversarial: the augmenter raises the task's loss, where the paper's lowers it.
        spread: the least and the most that the prior's spread may become, as shares of what it was.
        prob: the chance that a sample is deformed in the network's turn.
        t_range: as for ``RandGeodesicDeformd``, like ``rotate_range``, ``scale_range``, ``translate_range``,
            ``padding_mode``, ``sharpen`` and ``detail``.

    Raises:
        ValueError: a setting is out of range.

    Example::

        JointSettings(batch_size=8, rotate_range=0.2, adversarial=True)
    """

    batch_size: int = 16
    network_steps: int = 50
    augmenter_steps: int = 5
    learning_rate: float = 1e-3
    task_weight: float = 100.0
    adversarial: bool = False
    spread: tuple[float, float] = (0.9, 1.5)
    prob: float = 1.0
    t_range: Sequence[float] | None = None
    rotate_range: Range = None
    scale_range: Range = None
    translate_range: Range = None
    padding_mode: Literal["border", "zeros", "reflection"] = "border"
    sharpen: bool = False
    detail: float = 0.0

    def __post_init__(self) -> None:
        counts = {"batch_size": (1, 2**16), "network_steps": (1, MOST_STEPS), "augmenter_steps": (0, MOST_STEPS)}
        check_numbers(self, counts=counts, positive=("learning_rate", "task_weight"))
        self.augmenter(RandomGeodesics())
        if not (len(self.spread) == 2 and 0 < self.spread[0] <= 1 <= self.spread[1]):
            raise ValueError(f"spread must be a (least, most) pair with 0 < least <= 1 <= most, not {self.spread!r}.")
        if not 0 <= self.prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {self.prob}.")
        if self.padding_mode not in _PADDINGS:
            raise ValueError(f"padding_mode must be one of {_PADDINGS}, not {self.padding_mode!r}.")

    def augmenter(self, model: Model) -> Augmenter:
        affine = AffineRanges(self.rotate_range, self.scale_range, self.translate_range)
        return Augmenter(model=model, t_range=self.t_range, affine=affine, detail=self.detail, sharpen=self.sharpen)
