"""Solid shapes on an empty or noisy background, which have little to go by but their outlines."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_geoaug import GeodesicSubspace, PlacementError, load_model

pytestmark = pytest.mark.slow


def solid(seed, size, *, order=2, core=False, radius=0.3, noise=0.0):
    """An ellipsoid, or with ``order=inf`` a box, and its mask."""
    rng = np.random.RandomState(seed)
    places = (np.moveaxis(np.indices((size,) * 3), 0, -1) + 0.5) / size - 0.5
    places /= radius * rng.uniform(0.75, 1.25, 3)
    mask = np.linalg.norm(places, order, axis=-1) < 1
    image = mask + 0.6 * core * (np.linalg.norm(places - rng.uniform(-0.15, 0.15, 3), axis=-1) < 0.4)
    return torch.tensor(image + noise * rng.standard_normal(mask.shape)).float()[None], torch.tensor(mask)[None]


@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize("order", [2, np.inf])
def test_outlines_are_matched_on_a_constant_background(order, core):
    images, masks = zip(*(solid(seed, 20, order=order, core=core) for seed in range(6)), strict=True)
    model = GeodesicSubspace.fit(images[:3], progress=False)
    assert min(model.tie(image).score for image in images) > 0.85
    for image, mask in zip(images[1:], masks[1:], strict=True):
        warped = model.towards(images[0], image)(masks[0], mode="label")
        assert 2 * (warped & mask).sum() / (warped.sum() + mask.sum()) > 0.9


def test_a_small_structure_amid_noise_is_placed_despite_low_scores():
    images = [solid(seed, 48, radius=0.15, noise=0.1)[0] for seed in range(4)]
    model = GeodesicSubspace.fit(images[:3], template=solid(4, 48, radius=0.15, noise=0.1)[0], progress=False)
    assert model.tie(images[3]).score < 0.2


@pytest.mark.parametrize("core", [False, True])
def test_an_outline_alone_is_no_head(core):
    image = MetaTensor(solid(0, 48, core=core)[0], torch.diag(torch.tensor([5.0, 5, 5, 1])))
    with pytest.raises(PlacementError, match="other anatomy"):
        load_model("brain-t1").tie(image)
