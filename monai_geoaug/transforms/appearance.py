"""One-shot synthesis: an unlabelled scan's appearance, a labelled scan's labels, and a sampled shape."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import KeysCollection

from monai_geoaug.geometry import images
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.loading import ModelLike
from monai_geoaug.synthesis.appearance import appearance_sources, transfer_appearance
from monai_geoaug.transforms.deform import RandGeodesicDeformd


class RandGeodesicAppearanced(RandGeodesicDeformd):
    """Deform a labelled scan, and show it with the intensities of a random unlabelled one (Shen et al., section 4.2).

    The unlabelled scan is carried through the model's template into the deformed scan's frame, so that it and the
    labels are each resampled once. Scans that register badly are left out. Inverting undoes the deformation only.

    Args:
        keys: the image and its labels, as for ``RandGeodesicDeformd``.
        model: an atlas subspace or an MGAug model, its path, or a pretrained name.
        prob: how often a sample is deformed.
        unlabelled: the scans that lend their appearance, given as to ``fit``. They are held in memory, and any that
            were not in the fit are registered now. Their labels, if they have any, are not used.
        fold: the fold of those to hold out, as for ``fit``.
        transform: their deterministic preprocessing, which should be the samples' own.
        image_key: the key that takes on their appearance, and where their dictionaries have the image. By default,
            the first bilinear key.
        appearance_prob: how many of the deformed samples change appearance. The rest keep their own.
        mask: keep the sample's own voxels where the two scans disagree, since its labels would be wrong there.
        rescale: give the lent intensities the sample's mean and standard deviation. Turn it off for calibrated
            values, such as CT's, that ``transform`` has put on the samples' scale.
        progress: show a bar once the unlabelled scans have taken five seconds.
        options: ``t_range``, the affine ranges and any other argument of ``RandGeodesicDeformd``.

    Returns:
        A call returns a new dictionary. Each key keeps its dtype, and gains one entry in its history.

    Raises:
        ValueError: the model is random or pairwise.
        PlacementError: none of the unlabelled scans registers.

    Example::

        model = GeodesicSubspace.fit([labelled, *unlabelled])
        RandGeodesicAppearanced(["image", "label"], model, prob=1, unlabelled=unlabelled)
    """

    def __init__(
        self,
        keys: KeysCollection,
        model: ModelLike,
        prob: float = 0.1,
        *,
        unlabelled: Any,
        fold: Fold = None,
        transform: Any = None,
        image_key: Hashable | None = None,
        appearance_prob: float = 0.3,
        mask: bool = True,
        rescale: bool = True,
        progress: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(keys, model, prob, **options)
        if not (isinstance(self.model, FittedModel) and self.model.through_template):
            raise ValueError(
                "Appearance is carried through a template, which random and pairwise models do not use. Pass "
                "GeodesicSubspace.fit(labelled + unlabelled), with the default strategy='atlas'."
            )
        if not 0 <= appearance_prob <= 1:
            raise ValueError(f"appearance_prob must be from 0 to 1, not {appearance_prob}.")
        bilinear = [key for key, (mode, _) in self._interpolations.items() if mode == "bilinear"]
        self.image_key = next(iter(bilinear), None) if image_key is None else image_key
        if self.image_key not in bilinear:
            raise ValueError(f"image_key must be one of keys whose mode is 'bilinear', {bilinear}, not {image_key!r}.")
        self.appearance_prob, self.mask, self.rescale = appearance_prob, mask, rescale
        self._fitted = self.model
        cohort = self._fitted.images_of(unlabelled, transform, str(self.image_key), fold=fold)
        self._sources = appearance_sources(self._fitted, cohort, self.device, progress)

    @property
    def unlabelled(self) -> list[str]:
        """The names of the scans that lend their appearance: those that were given, less those left out."""
        return list(self._sources.names)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        rng, key = self._generator(), self.image_key
        (plan,) = self._planned([data], rng)
        (result,), _ = self._applied([plan])
        if plan.deformation and plan.location and not plan.location.tie.failed and key in result:
            tie, onto = plan.location.tie, plan.warps[key].onto
            sources = np.flatnonzero(self._sources.groups == tie.group)
            if len(sources) and rng.random_sample() < self.appearance_prob:
                source, values = self._sources[sources[rng.randint(len(sources))]], images.voxels(result[key])
                how = {"mask": self.mask, "rescale": self.rescale, "sharpen": self.augmenter.sharpen}
                lent = transfer_appearance(
                    self._fitted, source, tie, plan.deformation, images.in_dims(values, onto), onto, **how
                )
                values.copy_(lent.view(values.shape))
        return {**data, **result}


RandGeodesicAppearanceD = RandGeodesicAppearanceDict = RandGeodesicAppearanced
