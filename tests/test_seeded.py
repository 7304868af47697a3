"""What a seed gives, through every interface and for each released model.

After a change that is meant to alter it, ``python -m tests.test_seeded`` stores the results again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate

import monai_geoaug as geo
from monai_geoaug.io import read_image
from tests.transforms.helpers import KEYS, deform, like, values

RELEASED = Path(__file__).parent / "models" / "released" / "1"
STORED = Path(__file__).with_name("seeded.npz")
MODELS = ["atlas", "mgaug", "pairwise", "random", "statistics", "brain-t1", "hippocampus-mri"]


def tied(name):
    """A model, and a sample with its tie. No registration is involved, since that may improve."""
    model = geo.load_model(name if "-" in name else RELEASED / f"{name}.safetensors")
    if isinstance(model, geo.ShapeStatistics):
        (case,) = geo.report.cases.template_cases(model)
        image, tie = case.scan.source, {"geodesic_tie": case.tie.to_tensor()}
    else:
        image, tie = read_image(RELEASED / "scan.nii.gz").float(), {}
    image = like(image, values(image) / image.max())
    return model, {"image": image, "label": like(image, (values(image) * 3).round()), **tie}


def results(name):
    model, sample = tied(name)
    image, tie = sample["image"], sample.get("geodesic_tie")
    turning = deform(model=model, rotate_range=[0.2] * 3, translate_range=2, spatial_size=20, sharpen=True)
    inferer = geo.GeodesicTTAInferer(model, activation=None, num_samples=3, scale_range=0.1)
    found = {
        "sample": model.sample(image, np.random.RandomState(1), tie=tie).displacement(),
        "deform": deform(model=model, seed=1)(sample)["image"],
        "label": deform(model=model, seed=1)(sample)["label"],
        "affine": turning(sample)["image"],
        "inverse": turning.inverse(turning(sample))["image"],
        "detail": deform(model=model, detail=1)(sample)["image"],
        "array": geo.RandGeodesicDeform(model, 1).set_random_state(2)(image, tie=tie),
        "batch": deform(model=model, kind=geo.RandGeodesicBatchd, prob=0.7)(list_data_collate([sample] * 3))["image"],
        "crop": list_data_collate(
            deform(model=model, kind=geo.RandGeodesicCropd, spatial_size=12, num_samples=3, prob=0.7)(sample)
        )["image"],
    }
    if tie is not None or not model.tie(image).labelled:
        found["inferer"] = inferer(MetaTensor(image[None]).copy_meta_from(image), torch.square, tie=tie)
    if name in ("atlas", "mgaug"):
        options = {"unlabelled": [RELEASED / "scan.nii.gz"], "appearance_prob": 1, "mask": False}
        found["appearance"] = deform(KEYS, model, kind=geo.RandGeodesicAppearanced, **options)(sample)["image"]
    flat = {key: values(result).flatten().numpy() for key, result in found.items()}
    return {f"{name} {key}": each[np.linspace(0, len(each) - 1, 200).astype(int)] for key, each in flat.items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_seed_gives_what_it_gave(name):
    with np.load(STORED) as stored:
        for key, found in results(name).items():
            # A label may be tied between two classes.
            assert np.mean(np.abs(found - stored[key]) > 2e-3) <= 0.005 * key.endswith("label"), key


if __name__ == "__main__":
    np.savez_compressed(STORED, **{key: found for name in MODELS for key, found in results(name).items()})
