"""The losses of the image analysis tasks (Hossain and Zhang, equations 15 and 16)."""

from collections.abc import Callable

from monai.losses import DiceCELoss
from monai.networks.utils import one_hot
from torch import Tensor
from torch.nn import functional


def check_outputs(logits: Tensor, highest_class: int) -> None:
    if logits.shape[1] <= highest_class:
        raise ValueError(
            f"The data has a class {highest_class}, but the network has {logits.shape[1]} output(s). It needs one for "
            "each class from 0 up, a segmentation's background included."
        )


def _cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Through probabilities: given indices, torch uses NLLLoss, which its deterministic mode forbids on CUDA."""
    return functional.cross_entropy(logits, one_hot(classes[:, None], logits.shape[1]))


LOSSES: frozendict[str, Callable[[Tensor, Tensor], Tensor]] = frozendict(
    classification=_cross_entropy, segmentation=DiceCELoss(softmax=True)
)
"""From the network's logits, and classes or each class's share of each voxel, to the mean loss."""
