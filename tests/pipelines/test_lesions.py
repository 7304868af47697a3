"""A lesion is not anatomy: no draw should grow or shrink it more than the tissue around it."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_geoaug import GeodesicSubspace

pytestmark = pytest.mark.slow

CENTRES = [(14, 18, 20), (33, 36, 28), (32, 16, 16), (15, 38, 30), (24, 42, 14), (24, 14, 33)]
LESION = 250


@pytest.mark.parametrize("lesion_labels", [None, [LESION]])
def test_a_bright_lesion_changes_volume_like_its_surroundings(real_files, load, lesion_labels):
    cohort, distances = [], []
    for item, centre in zip(real_files("ixi-deep-brain"), CENTRES, strict=False):
        image, label = (load(item)[key] for key in ("image", "label"))
        distances.append(torch.from_numpy(np.linalg.norm(np.indices(image.shape[1:]).T - centre, axis=-1).T))
        planted = {"image": (image, 1.6 * float(np.percentile(image, 98))), "label": (label, LESION)}
        cohort.append(
            {
                key: MetaTensor(old.as_tensor().masked_fill(distances[-1] < 5, new), old.affine)
                for key, (old, new) in planted.items()
            }
        )
    model, rng = GeodesicSubspace.fit(cohort, lesion_labels=lesion_labels, progress=False), np.random.RandomState(0)
    changes = []
    for item, distance in zip(cohort, distances, strict=True):
        for _ in range(12):
            growth = model.sample(item["image"], rng).inverse().jacobian_determinant()
            changes.append(
                [
                    growth[distance < 5].mean().log(),
                    growth[(distance >= 6) & (distance < 11)].log().square().mean().sqrt(),
                ]
            )
    lesion, tissue = torch.tensor(changes).square().mean(0).sqrt()
    assert lesion <= tissue
