from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.integration import FoldCount, Outcome, integrate
from monai_geoaug.augment.sample import Item
from monai_geoaug.geometry.grid import about
from tests.transforms.helpers import deform, same


def draws_of(model, scan, count, **options):
    augmenter, rng = Augmenter(model=model, **options), np.random.RandomState(0)
    sample = augmenter.locate({"image": Item(scan["image"])})
    return [augmenter.draw(sample, rng) for _ in range(count)]


def test_each_warning_about_folds_is_given_once_whichever_comes_first():
    count = FoldCount()
    with pytest.warns(UserWarning, match="weakened"):
        count.add([Outcome(None, 1, weakened=True)] * 30)
    with pytest.warns(UserWarning, match="shortened"):
        count.add([Outcome(None, 1, shortened=True)] * 30)
    count.add([Outcome(None, 1, shortened=True, weakened=True)] * 30)


def test_draws_do_not_depend_on_the_threads_or_the_batch(random_model, scan):
    draws = draws_of(random_model, scan, 9, t_range=(0, 6))
    alone, threads = [integrate([draw])[0] for draw in draws], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        together = integrate(draws)
    finally:
        torch.set_num_threads(threads)
    for draw, one, other in zip(draws, alone, together, strict=True):
        assert torch.equal(one.deformation.pull.displacement, other.deformation.pull.displacement)
        assert one[1:] == other[1:]
        assert one.shortened == (one.t < draw.path.t)
    assert 0 < sum(outcome.shortened for outcome in alone) < 9


def test_a_short_draw_barely_moves_a_scan_that_lies_upside_down(model, scan):
    (draw,) = draws_of(model, scan, 1, t_range=(1e-3, 1e-3))
    tie = replace(draw.path.tie, pose=about(np.diag([-1.1, -0.9, 1.0]), draw.grid.centre))
    (outcome,) = integrate([draw._replace(path=draw.path._replace(tie=tie))])
    assert outcome.deformation.displacement().abs().max() < 0.05 * draw.grid.spacing.min()


def test_an_augmenter_alone_gives_the_transform_s_result(model, scan):
    transform, augmenter = deform(model=model), Augmenter(model=model)
    sample = augmenter.locate({"image": Item(scan["image"]), "label": Item(scan["label"], "label")})
    rng = transform._generator()
    rng.random_sample()  # Whether to deform.
    (result,) = augmenter([sample], rng)
    expected = transform.set_random_state(0)(scan)
    assert all(same(result[key], expected[key]) for key in expected)
