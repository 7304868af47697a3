"""The correction, on votes whose faults are known."""

import numpy as np
import pytest
import torch

from monai_geoaug import propagate_labels
from monai_geoaug.geometry import Grid
from monai_geoaug.label_fusion.correction import Correction, _regression
from monai_geoaug.label_fusion.voting import Votes
from monai_geoaug.registration.volume import RegistrationImage, Volume

SHAPE = 48, 56
X, Y = torch.meshgrid(*(torch.arange(float(n)) for n in SHAPE), indexing="ij")


def tally_of(shares):
    shares, classes = torch.stack(shares).topk(2, 0)
    return Votes(classes.int(), shares)


def scan_of(image, affine=None):
    return RegistrationImage(
        Volume(image[None].contiguous(), Grid(tuple(image.shape), np.eye(3) if affine is None else affine))
    )


def disc(seed, grown=0.0, moved=(0, 0), contrast=0.5):
    """A scan of a disc, the votes for a disc that is off by so many pixels, and the truth."""
    rng = np.random.default_rng(seed)
    x, y, radius = rng.uniform((20, 24, 10), (28, 32, 14))
    truth = torch.hypot(X - x, Y - y) < radius
    share = (radius + grown - torch.hypot(X - x - moved[0], Y - y - moved[1])).sigmoid()
    image = 0.2 + contrast * truth + torch.tensor(rng.normal(0, 0.05, SHAPE), dtype=torch.float32)
    return scan_of(image), tally_of([1 - share, share]), truth.int()


def errors(correction, scan, tally, truth):
    """How many pixels are wrong after the correction, as a share of those before it."""
    return (correction(scan, tally) != truth).sum() / (tally.classes[0] != truth).sum()


@pytest.mark.parametrize("fault", [{"grown": -1.5}, {"grown": 1.5}, {"moved": (0, 2)}])
def test_a_habit_of_the_votes_is_unlearned_where_the_image_shows_nothing(fault):
    correction = Correction.learned(disc(seed, contrast=0, **fault) for seed in range(5))
    assert errors(correction, *disc(9, contrast=0, **fault)) < 0.3


@pytest.mark.parametrize("contrast", [0.5, -0.2])
def test_an_outline_that_missed_at_random_returns_to_the_images_edge(contrast):
    moves = np.random.default_rng(0).normal(0, 1.2, (5, 2))
    correction = Correction.learned(disc(seed, moved=move, contrast=contrast) for seed, move in enumerate(moves))
    assert errors(correction, *disc(9, moved=(1, -1), contrast=contrast)) < 0.3


def test_classes_that_a_slice_parts_come_out_flat():
    def halves(seed):
        truth = (24 + seed < Y).int()
        share = (Y - 24.5 - seed - 2 * (X / 4 + seed).sin()).sigmoid()
        return scan_of(torch.ones(SHAPE)), tally_of([0 * share, 1 - share, share]), truth + 1

    assert errors(Correction.learned(map(halves, range(5))), *halves(7)) < 0.2


def test_how_a_scan_is_stored_does_not_matter():
    correction = Correction.learned(disc(seed, moved=(0, 2)) for seed in range(5))
    scan, tally, _ = disc(9, moved=(1, 2))

    def turned(values):
        return values.flip(-1).transpose(-1, -2)

    other = scan_of(turned(scan.image.values[0]), np.array([[0.0, 1, 0], [-1, 0, SHAPE[1] - 1], [0, 0, 1]]))
    assert torch.equal(correction(other, Votes(*map(turned, tally))), turned(correction(scan, tally)))


def test_one_scan_or_unknown_voxels_teach_nothing():
    scan, tally, truth = disc(0, grown=2)
    for examples in [(scan, tally, truth)], [(scan, tally, truth * 0 - 1)] * 3:
        assert torch.equal(Correction.learned(examples)(scan, tally), tally.classes[0])


def test_votes_without_a_dispute_stand():
    scan, _, truth = disc(9)
    correction = Correction.learned(disc(seed, grown=2) for seed in range(3))
    assert torch.equal(correction(scan, tally_of([1.0 - truth, 1.0 * truth])), truth)


def test_the_regression_finds_the_weights_that_made_the_data():
    generator, weights = torch.Generator().manual_seed(0), torch.tensor([0.5, -1.0, 2.0])
    evidence = torch.randn(40, 1000, 3, generator=generator)
    second = torch.bernoulli((evidence @ weights).sigmoid(), generator=generator)
    assert torch.allclose(_regression(list(zip(evidence, second, strict=True))), weights, atol=0.05)


def test_real_scans_labels_gain_from_it(real_files, load, monkeypatch):
    scans, correct, ratios = [load(item) for item in real_files("ixi-deep-brain")[:4]], Correction.__call__, []

    def compared(self, scan, tally):
        truth = scans[3]["label"].as_tensor()[0]
        ratios.append(errors(lambda *given: correct(self, *given), scan, tally, truth))
        return tally.classes[0]

    monkeypatch.setattr(Correction, "__call__", compared)
    propagate_labels([*scans[:3], {"image": scans[3]["image"]}], progress=False)
    assert ratios[0] < 0.97
