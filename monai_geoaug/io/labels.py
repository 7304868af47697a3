"""Reduce any form of segmentation to one integer class a voxel."""

from collections.abc import Sequence

import numpy as np

_MODULUS = 1_000_000_007  # A prime that leaves room to add two residues in int32.
_BASE = 65_537
_MOST_VALUES, _MOST_LEVELS = 4096, 128


def class_map(label: np.ndarray) -> np.ndarray:
    """The (*spatial) int32 classes of a (channels, *spatial) segmentation, with background 0.

    One channel keeps its values, rounded, which also thresholds a soft mask. With C channels, each is a mask:

    - a voxel in channel c alone is class c, so a one-hot label gives back its indices;
    - channel 0 alone is class 0 if that channel is the background, and class C if it is a structure;
    - a voxel in several channels is C + 1 + the sum of their 2^c;
    - a value other than 1 or 255, as in a layer of a Slicer segmentation or a colour, makes a class of its own.

    A number thus never depends on which classes a scan happens to have.
    """
    if len(label) == 1:
        return (np.rint(label[0]) if label.dtype.kind == "f" else label[0]).astype(np.int32)
    alone, combination, count = np.zeros((3, *label.shape[1:]), np.int32)
    for channel in range(len(label) - 1, -1, -1):
        mask = label[channel] > 0.5
        if (levels := _levels(label[channel], mask)) is not None:
            extra = levels % _MODULUS * pow(_BASE, channel + 1, _MODULUS)
            combination[mask] = (combination[mask] + extra) % _MODULUS
            count[mask] += levels > 0
        # A mask that covers everything, such as a picture's alpha, separates nothing.
        if mask.all() or (channel == 0 and _is_background(mask, count > 0)):
            continue
        alone[mask] = channel or len(label)
        combination[mask] = (combination[mask] + pow(2, channel, _MODULUS)) % _MODULUS
        count += mask
    return np.where(count > 1, combination + (len(label) + 1), alone)


def _levels(values: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """By how much a channel exceeds a plain mask within its own, if it holds classes rather than degrees."""
    inside = values[mask]
    if not inside.size or inside.max() < 2 or (mask.all() and inside.min() == inside.max()):
        return None
    present = np.unique(inside)
    if len(present) > _MOST_LEVELS or (present % 1).any():
        return None
    return np.where(inside == 255, 0, inside.astype(np.int64) - 1)


def _is_background(mask: np.ndarray, others: np.ndarray) -> bool:
    """Whether a mask avoids the others and fills most of what they leave. Padding may keep it from filling all."""
    return bool(not (mask & others).any() and 2 * np.count_nonzero(mask) > np.count_nonzero(~others))


def numbered(labels: Sequence[np.ndarray], names: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The (channels, classes) values that some segmentations hold, and each one as (*spatial) int32 indices into them.

    Unlike ``class_map`` this loses nothing, be they colours or overlapping masks. The background comes first: it is
    zero in every channel, or else the commonest value.
    """
    tables, codes, counts = [], [], []
    for label, name in zip(labels, names, strict=True):
        if len(label) != len(labels[0]):
            raise ValueError(f"{names[0]} has {len(labels[0])} channel(s), but {name} has {len(label)}.")
        # A file's scaling leaves whole numbers a little off, and differently in each file.
        label = np.where(abs(label - label.round()) < 0.01, label.round(), label) if label.dtype.kind == "f" else label
        flat, code = label.reshape(len(label), -1), np.zeros(label[0].size, np.int64)
        for channel in flat:
            values = np.unique(channel)
            code = code * len(values) + np.searchsorted(values, channel)
            present = np.unique(code)
            if len(present) > _MOST_VALUES:
                raise ValueError(f"{name} has over {_MOST_VALUES} different values, so it is no segmentation.")
            code = np.searchsorted(present, code)
        table = np.empty((len(flat), len(present)), flat.dtype)
        table[:, code] = flat
        tables.append(table)
        codes.append(code.astype(np.int32).reshape(label.shape[1:]))
        counts.append(np.bincount(code))
    palette, places = np.unique(np.hstack(tables), axis=1, return_inverse=True)
    background = np.where(palette.any(0), np.bincount(places.ravel(), np.hstack(counts)), np.inf).argmax()
    order = np.argsort(np.arange(palette.shape[1]) != background, kind="stable")
    renumbered = np.split(np.argsort(order)[places.ravel()].astype(np.int32), np.cumsum(list(map(len, counts)))[:-1])
    return palette[:, order], [own[code] for own, code in zip(renumbered, codes, strict=True)]
