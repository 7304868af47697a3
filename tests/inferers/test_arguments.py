"""What the network is given besides the image."""

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer

from monai_geoaug import GeodesicTTAInferer

pytestmark = pytest.mark.slow

SHAPE = 24, 28
PLACES = torch.stack(torch.meshgrid(*(torch.arange(float(size)) for size in SHAPE), indexing="ij"))
BATCH = torch.stack([PLACES + 0.25, PLACES.flip(1) + 0.25])


def calls(inputs, *args, options=None, **kwargs):
    """What the network gets for each batch of views."""
    seen = []
    options = {"num_samples": 4, "translate_range": [(3, 4), (-4, -3)], "views_per_batch": 2, **(options or {})}
    GeodesicTTAInferer(activation=None, **options)(
        inputs, lambda batch, *a, **k: seen.append((batch, a, k)) or batch, *args, **kwargs
    )
    return seen[1:]


def test_images_move_with_their_own_scan_wherever_they_are_among_the_arguments():
    rows = BATCH[:, 0].long()
    seen = calls(BATCH, BATCH.clone(), prompts={"masks": [rows, rows[:, None].float(), rows.numpy()]})
    assert [len(batch) for batch, _, _ in seen] == [4, 2]
    for batch, (same,), named in seen:
        classes, floats, array = named["prompts"]["masks"]
        assert torch.equal(same, batch)
        assert (classes.dtype, classes.shape) == (torch.int64, batch[:, 0].shape)
        assert (classes + 0.25 - batch[:, 0]).abs().max() < 0.8 < (classes[:2] - rows).abs().float().mean()
        assert torch.equal(floats[:, 0], classes.float())
        assert np.array_equal(array, classes)


@pytest.mark.parametrize("index", [0, slice(1), (None, slice(1))], ids=["bare", "channel", "batch of one"])
def test_an_image_that_the_scans_share_is_warped_for_each(index):
    for batch, (shared,), _ in calls(BATCH[[0, 0]], BATCH[0][index]):
        assert torch.equal(shared, batch[:, :1])


def test_what_each_scan_has_is_repeated_and_the_rest_is_passed_on():
    table, log = torch.ones(5, 2), []
    for batch, _, named in calls(BATCH, age=torch.tensor([30, 70]), table=table, log=log):
        assert named["age"].tolist() == [30, 70] * (len(batch) // 2)
        assert named["table"] is table
        assert named["log"] is log


def test_a_mask_is_not_filled_with_the_scan_s_fill_value():
    for batch, (mask,), _ in calls(BATCH, torch.ones(2, 1, *SHAPE, dtype=torch.bool), options={"padding_mode": -1000}):
        assert torch.equal(mask[:, 0], batch[:, 0] != -1000)
        assert not mask.all()


def test_a_condition_comes_back_in_place_through_sliding_windows():
    mask = (BATCH[:, :1] - 12).abs().lt(4) * (BATCH[:, 1:] - 14).abs().lt(4).float()
    options = {"num_samples": 4, "include_original": False, "translate_range": [(4, 5)] * 2, "views_per_batch": 3}
    inferer = GeodesicTTAInferer(activation=None, inferer=SlidingWindowInferer((16, 16)), **options)
    found = inferer(BATCH[:, :1], lambda batch, condition: condition, condition=mask)
    assert ((found > 0.5) != mask).sum() < 0.15 * mask.sum()


@pytest.mark.parametrize("name", ["num_samples", "views_per_batch"])
@pytest.mark.parametrize("count", [0, 2.5, 10**9])
def test_absurd_counts_are_refused(name, count):
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        GeodesicTTAInferer(activation=None, **{name: count})
