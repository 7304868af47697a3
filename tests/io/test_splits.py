import json

import pytest
import torch
from monai.data import Dataset

from monai_geoaug.io import list_items
from monai_geoaug.io.discovery import ignore_label


def images(data, **options):
    return [item["image"] for item in list_items(data, **options)]


@pytest.mark.parametrize("spell", [int, float, str])
def test_a_list_with_folds_needs_to_be_told_which_to_hold_out(spell):
    entries = [{"image": f"{n}.nii", "fold": spell(n % 3)} for n in range(5)]
    with pytest.raises(ValueError, match=r"folds 0, 1, 2\. Pass fold="):
        list_items(entries)
    with pytest.raises(ValueError, match="fold=3 would hold nothing out"):
        list_items(entries, fold=3)
    assert images(entries, fold=0) == ["1.nii", "2.nii", "4.nii"]
    assert images(torch.utils.data.Subset(Dataset(entries), [0, 4]), fold=0) == ["4.nii"]
    assert list_items(entries, fold="all") == entries


def test_the_ignore_label_of_nnunet(tmp_path):
    assert ignore_label(tmp_path) is None
    assert ignore_label([{"image": "a.nii"}]) is None
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "ignore": 2}}))
    assert ignore_label(tmp_path) == ignore_label(tmp_path / "dataset.json") == 2
