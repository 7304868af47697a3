"""The further arguments of a network, such as ``condition=``, as they are for a batch of views."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from monai_geoaug.augment.sample import Item
from monai_geoaug.geometry import images
from monai_geoaug.inferers import views
from monai_geoaug.kernels import Padding

type Call = tuple[tuple[Any, ...], dict[str, Any]]


def _holds_no_array(node: Any) -> bool:
    return not any(isinstance(leaf, images.Image) for leaf in _pytree.tree_leaves(node))


class Arguments:
    """The positional and keyword arguments of one call, and the tensors in any tuple, list or dictionary among them.

    One whose last axes are the batch's spatial shape is an image, and is warped with each view. Another tensor with an
    entry for each scan is repeated for each view. Everything else is passed on as it is.
    """

    def __init__(self, call: Call, inputs: Tensor, padding: Padding, sharpen: bool) -> None:
        self._count, self._shape = len(inputs), tuple(inputs.shape[2:])
        self._leaves, self._layout = _pytree.tree_flatten(call, is_leaf=_holds_no_array)
        # A fill value is meant for the scan, not for a mask.
        padding = padding if isinstance(padding, str) else 0.0
        self._images: dict[int, Item] = {}
        for n, leaf in enumerate(self._leaves):
            if isinstance(leaf, images.Image) and tuple(leaf.shape[-len(self._shape) :]) == self._shape:
                self._leaves[n] = leaf = leaf.to(inputs.device) if isinstance(leaf, Tensor) else leaf
                batch = images.voxels(leaf).reshape(len(leaf) if self._is_batch(leaf) else 1, -1, *self._shape)
                # Whole numbers are classes in floats too, since MONAI loads labels so.
                if batch.is_floating_point() and not torch.equal(batch, batch.round()):
                    item = Item(views.sharpened(batch) if sharpen else batch, "bilinear", padding)
                else:
                    item = Item(batch, "label", padding)
                self._images[n] = item

    def _is_batch(self, image: images.Image) -> bool:
        leading = image.ndim - len(self._shape)
        return (leading > 0 and len(image) == self._count) or (leading > 1 and len(image) == 1)

    def unwarped(self) -> Call:
        """For the scans themselves. Images are copied, since a network may change its input in place."""
        leaves = [
            leaf.clone() if n in self._images and isinstance(leaf, Tensor) else leaf
            for n, leaf in enumerate(self._leaves)
        ]
        return _pytree.tree_unflatten(leaves, self._layout)

    def for_views(self, count: int, warp: Callable[[Item], Tensor]) -> Call:
        """For each scan's first view, then each one's second, up to ``count``. ``warp`` gives those of a batch."""
        leaves = list(self._leaves)
        for n, leaf in enumerate(leaves):
            if n in self._images:
                warped = self._shaped(warp(self._images[n]), leaf)
                leaves[n] = warped if isinstance(leaf, Tensor) else warped.numpy()
            elif isinstance(leaf, Tensor) and leaf.shape[:1] == (self._count,) and count > 1:
                leaves[n] = torch.cat([images.voxels(leaf)] * count)
        return _pytree.tree_unflatten(leaves, self._layout)

    def _shaped(self, warped: Tensor, image: images.Image) -> Tensor:
        """An image that several views shared gains a batch axis, and a channel axis if it had none."""
        if len(warped) == 1:
            return warped.view(image.shape)
        if self._is_batch(image):
            return warped.view(-1, *image.shape[1:])
        return warped.view(-1, *image.shape) if image.ndim > len(self._shape) else warped
