"""A network's scores: checked, turned into probabilities, and turned back."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from monai_geoaug.geometry import images

type Activation = Literal["softmax", "sigmoid"] | None

_LEAST = 1e-30  # One infinite score would become NaN in Invertd.
_LEAST_LOG = -60.0  # Smaller exponents give denormal numbers, on which a CPU crawls.
_HUGE = 1e30
_CHUNK_VALUES = 20_000_000
_MOST_LOGIT = 16.0  # Beyond it, float32 cannot tell a sigmoid from one.


def heads(output: Any) -> dict[Hashable, Tensor]:
    """Each tensor of a network's output: the output itself, or the entries of a tuple, list or dictionary."""
    entries: dict[Hashable, Any] = {None: output}
    if isinstance(output, Mapping):
        entries = dict(output)
    elif isinstance(output, Sequence):
        entries = dict(enumerate(output))
    if not entries or not all(isinstance(entry, images.Image) for entry in entries.values()):
        raise TypeError(
            f"The network must return scores as a tensor, or a tuple or dictionary of them, not {output!r:.80}."
        )
    return {name: images.voxels(entry).detach() for name, entry in entries.items()}


def like_output(kind: type, entries: Mapping[Hashable, Tensor]) -> Any:
    """What ``heads`` took apart, put together again."""
    if issubclass(kind, Mapping):
        return dict(entries)
    if issubclass(kind, Sequence):
        return list(entries.values()) if issubclass(kind, list) else tuple(entries.values())
    return entries[None]


def check(scores: Tensor, images_shape: Sequence[int], activation: Activation, *, may_be_coarser: bool) -> None:
    """Raise unless these are usable scores for a batch of this shape. Deep supervision gives coarser ones."""
    (batch, _, *shape), spatial = images_shape, list(scores.shape[2:])
    dense = spatial == shape or (may_be_coarser and len(spatial) == len(shape))
    if not scores.ndim or len(scores) != batch or (spatial and not dense):
        raise ValueError(
            f"The network returned the shape {tuple(scores.shape)} for images of shape {tuple(images_shape)}. Expected "
            f"{(batch, 'classes', *shape)}, or {(batch, 'classes')} from a classifier."
        )
    if activation == "softmax" and (scores.ndim == 1 or scores.shape[1] == 1):
        raise ValueError("The softmax of one channel is always 1. Pass activation='sigmoid' for this network.")
    if scores.is_floating_point():
        low, high = torch.stack(torch.aminmax(scores)).tolist()
        # An activation makes sense of a logit that overflowed.
        if math.isnan(low) or (activation is None and math.isinf(high - low)):
            raise ValueError(
                "The network returned NaN or infinite scores. Check its weights and input, or turn amp off."
            )


def probabilities(scores: Tensor, activation: Activation) -> Iterator[tuple[slice, Tensor]]:
    """One item's (classes, ...) probabilities in float32, a few classes at a time, each with its slice."""
    count = max(_CHUNK_VALUES // scores[0].numel(), 1)
    parts = [slice(at, at + count) for at in range(0, len(scores), count)]
    if activation != "softmax":
        for part in parts:
            yield part, scores[part].float().sigmoid() if activation else scores[part].float()
        return
    top = scores.amax(0).float().clamp_(-_HUGE, _HUGE)

    def raised(part: slice) -> Tensor:
        return scores[part].float().clamp(-_HUGE, _HUGE).sub_(top).clamp_(min=_LEAST_LOG).exp_()

    only = raised(parts[0]) if len(parts) == 1 else None
    total = sum(raised(part).sum(0) for part in parts) if only is None else only.sum(0)
    for part in parts:
        yield part, (raised(part) if only is None else only).div_(total)


def as_scores(probabilities: Tensor, activation: Activation) -> Tensor:
    """Fused probabilities on the network's own scale, in place."""
    if activation == "softmax":
        return probabilities.clamp_(min=_LEAST).log_()
    if activation == "sigmoid":
        return probabilities.clamp_(_LEAST, 1).logit_().clamp_(max=_MOST_LOGIT)
    return probabilities
