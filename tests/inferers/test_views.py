"""What the network is shown."""

import numpy as np
import pytest
import torch

from monai_geoaug import GeodesicTTAInferer, RandomGeodesics, load_model
from monai_geoaug.io.phantoms import phantom


def shown(model, image, **options):
    views = []
    GeodesicTTAInferer(model, activation=None, include_original=False, **options)(
        image[None], lambda batch: views.append(batch[0]) or batch
    )
    return torch.stack(views[1:])


def test_views_show_the_anatomy_larger_than_draws_do(model, scan):
    image, rng = scan["image"], np.random.RandomState(0)
    tie, level = model.tie(image), 0.3 * float(image.max())
    draws = [model.sample(image, rng, tie=tie, t_range=(0.5, 1.2), num_targets=2)(image) for _ in range(40)]
    assert (shown(model, image, num_samples=40) > level).sum() > 1.01 * sum((draw > level).sum() for draw in draws)


@pytest.mark.parametrize(("shape", "reach"), [((40, 48), [2, 2]), ((40, 40, 4), [2, 2, 0.25])])
def test_views_are_shifted_by_up_to_two_voxels_and_less_across_a_thin_slab(shape, reach):
    places = torch.stack(torch.meshgrid(*(torch.arange(float(n)) for n in shape), indexing="ij"))
    views = shown(RandomGeodesics(magnitude=1e-6), places, num_samples=40)
    shifts = (views - places)[(..., *(n // 2 for n in shape))]
    np.testing.assert_allclose(shifts.abs().amax(0), reach, rtol=0.2)


def test_at_t_zero_every_view_is_the_scan():
    image = phantom(0, (20, 24))["image"]
    assert (shown(None, image, num_samples=3, t_range=(0, 0)) == image.as_tensor()).all()


def test_a_pretrained_models_views_move_towards_their_targets():
    assert GeodesicTTAInferer(load_model("hippocampus-mri"), activation=None).t_range == (0.5, 1.2)
