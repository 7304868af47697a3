"""Tie each scan to a model once, where MONAI caches the result."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.in_plane import InPlane
from monai_geoaug.augment.sample import LABEL_KEYS
from monai_geoaug.geometry import images
from monai_geoaug.geometry.provenance import TRUSTED, LabelAffine, grid_in
from monai_geoaug.kernels.transfer import as_device, check_usable
from monai_geoaug.metatensor import as_output, prepare_image
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.placement.locate import OnFailure, locate
from monai_geoaug.transforms.keys import TIE_KEY


class GeodesicAlignd(MapTransform):
    """Put the scan's tie in the dictionary, as one plain tensor. No voxel changes.

    A scan that was in the fit is looked up and any other is registered. The tie survives collation,
    ``PersistentDataset`` and ``set_track_meta(False)``, so pipelines that drop metadata need this step, last among
    their deterministic transforms.

    Args:
        keys: the image to tie, which is the first key not named as a label, and any others that lie in its world.
        model: the model that the random transforms or the inferer will use.
        tie_key: where to put the tie.
        id_key: where a sample has its id. By default, the one that the model was fitted with.
        class_key: where a training sample has its class. By default, the one that the model was fitted with. A sample
            without it gets the most similar class's template.
        on_failure: ``"random"`` warns of a scan that does not register, and flags its tie so that it gets random
            geodesics. ``"raise"`` raises ``PlacementError``.
        in_plane: no voxel moves here, so this is taken only for the sake of sharing options with the transforms.
        label_affine: as for ``RandGeodesicDeformd``.
        device: where to register.
        allow_missing_keys: tie whichever key is present, if any is.

    Returns:
        A call returns a new dictionary, with the tie under ``tie_key``.

    Raises:
        PlacementError: from a call, if the image has lost its geometry, or it is unclear where a label lies.

    Example::

        Compose([LoadImaged(keys), EnsureChannelFirstd(keys), GeodesicAlignd(keys, model)])
    """

    def __init__(
        self,
        keys: KeysCollection,
        model: ModelLike = None,
        *,
        tie_key: Hashable = TIE_KEY,
        id_key: Hashable | None = None,
        class_key: Hashable | None = None,
        on_failure: OnFailure = "random",
        in_plane: InPlane = "auto",
        label_affine: LabelAffine = None,
        device: str | torch.device | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.model, self.tie_key, self.device = as_model(model), tie_key, as_device(device)
        Augmenter(model=self.model, on_failure=on_failure, in_plane=in_plane, label_affine=label_affine)
        self.on_failure, self.label_affine = on_failure, label_affine
        self.id_key = self.model.id_key if id_key is None else id_key
        self.class_key = self.model.class_key if class_key is None else class_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        present = {key: prepare_image(data[key], key) for key in self.key_iterator(data) if key != self.class_key}
        if not present:
            return result
        check_usable(self.device)
        image = present[min(present, key=lambda key: key in LABEL_KEYS)]
        scan_id, group = data.get(self.id_key), data.get(self.class_key)
        location = locate(
            self.model,
            image,
            scan_id=scan_id,
            group=group,
            register=True,
            on_failure=self.on_failure,
            device=self.device,
        )
        apart = False
        for key, given in present.items():
            result[key] = as_output(images.voxels(given), given)
            grid = location.grid_of(given, key, is_label=key in LABEL_KEYS, label_affine=self.label_affine)
            if isinstance(result[key], MetaTensor) and grid_in(given, grid.dims).matches(grid):
                result[key].meta[TRUSTED] = True
            apart |= grid.shape == location.grid.shape and not grid.matches(location.grid)
        result[self.tie_key] = replace(location.signed_tie(), keys_apart=apart).to_tensor()
        return result


GeodesicAlignD = GeodesicAlignDict = GeodesicAlignd
