from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_geoaug.augment.path import Draw, FoldCount, realise
from monai_geoaug.geometry.grid import about


def requests_of(model, scan, count, **options):
    tie, rng = model.tie(scan["image"]), np.random.RandomState(0)
    return [Draw(model.draw(tie, rng, **options), tie.view) for _ in range(count)]


def test_each_warning_about_folds_is_given_once_whichever_comes_first():
    count = FoldCount()
    with pytest.warns(UserWarning, match="weakened"):
        count.add(30, 0, 0, weakened=30)
    with pytest.warns(UserWarning, match="shortened"):
        count.add(30, 30, 30)
    count.add(30, 30, 30, weakened=30)


def test_draws_do_not_depend_on_the_threads_or_the_batch(random_model, scan):
    requests, counts = requests_of(random_model, scan, 9, t_range=(0, 6)), (FoldCount(), FoldCount())
    alone = [realise([request], counts[0])[0] for request in requests]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        together = realise(requests, counts[1])
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(a.pull.displacement, b.pull.displacement) for a, b in zip(alone, together, strict=True))
    assert counts[0] == counts[1]
    assert 0 < counts[0].shortened < 9


def test_a_short_draw_barely_moves_a_scan_that_lies_upside_down(model, scan):
    ((route, grid, _),) = requests_of(model, scan, 1, t_range=(1e-3, 1e-3))
    pose = about(np.diag([-1.1, -0.9, 1.0]), grid.centre)
    route = route._replace(tie=replace(route.tie, pose=pose))
    (deformation,) = realise([Draw(route, grid)], FoldCount())
    assert deformation.displacement().abs().max() < 0.05 * grid.spacing.min()
