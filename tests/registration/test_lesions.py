import numpy as np
import pytest
import torch

from monai_geoaug import propagate_labels
from monai_geoaug.io.phantoms import phantom

pytestmark = pytest.mark.slow

SHAPE = (96, 96)


def carried(sources, **options):
    """The label that these sources give a healthy scan, and its true one."""
    healthy = phantom(4, SHAPE)
    (found,) = propagate_labels([*sources, {"image": healthy["image"]}], progress=False, **options)
    return found["label"].numpy(), healthy["label"].numpy()


def with_lesion(seed):
    """A bright lesion, labelled 9, in the middle of the largest structure."""
    scan = phantom(seed, SHAPE)
    label = scan["label"].numpy()[0]
    host = label == 1 + np.bincount(label.ravel())[1:].argmax()
    depth = -torch.nn.functional.avg_pool2d(torch.from_numpy(~host).float()[None], 15, 1, 7)[0]
    centre = np.unravel_index(int(depth.argmax()), SHAPE)
    disc = torch.from_numpy(np.hypot(*(np.indices(SHAPE) - np.reshape(centre, (2, 1, 1)))) < 5)
    scan["image"][0, disc], scan["label"][0, disc] = float(scan["image"].max()) * 1.3, 9
    return scan


def agreeing(found, truth):
    return (found == truth)[(found > 0) | (truth > 0)].mean()


@pytest.mark.parametrize("count", [1, 2])
def test_a_lesion_gives_way_to_the_organ_around_it(count):
    found, truth = carried([with_lesion(seed) for seed in range(count)], lesion_labels=9)
    assert 9 not in found
    assert agreeing(found, truth) > agreeing(*carried([phantom(seed, SHAPE) for seed in range(count)])) - 0.01


def test_a_lesions_mask_within_its_organs_is_not_carried():
    scan = with_lesion(0)
    scan["label"] = torch.cat([scan["label"] > 0, scan["label"] == 9])
    (organ, lesion), (truth,) = carried([scan], lesion_labels=[1])
    assert not lesion.any()
    assert agreeing(organ, truth > 0) > 0.95


def test_a_lone_scans_lesion_is_noticed():
    with pytest.raises(ValueError, match=r"but not in the others: 9\. .*lesion_labels"):
        carried([with_lesion(0)])
    assert 9 in carried([with_lesion(0)], min_dice=0)[0]


def test_the_ignore_label_is_kept_only_where_no_source_knows():
    sources = [phantom(seed, SHAPE) for seed in range(3)]
    for scan, start in zip(sources, (30, 30, 62), strict=True):
        scan["label"][:, start:] = 255
    found, truth = carried(sources, ignore_label=255)
    assert 255 not in found[:, :48]
    assert agreeing(found[:, 36:48], truth[:, 36:48]) > 0.9
    assert (found[:, 74:84, 20:-20] == 255).all()


@pytest.mark.parametrize(
    "options", [{"lesion_labels": "tumour"}, {"lesion_labels": [0]}, {"ignore_label": 2, "lesion_labels": 2}]
)
def test_values_that_are_no_class_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        carried([phantom(0, SHAPE)], **options)
