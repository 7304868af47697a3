import pytest

from monai_geoaug.io import list_items


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("Images/p{}.png", "GROUND_TRUTH/p{}.png"),
        ("IMAGESTR/p{}.nii", "segmentations/P{}.nrrd"),
        ("img/img000{}.nii", "label/label000{}.nii"),
        ("images/p{}.jpg", "masks/p{}_segmentation.png"),
        ("ct/p{}.nii", "gt/p{}.nii"),
        ("p{}.nii", "labels/p{}.nii"),
        ("p{}.nrrd", "p{}.seg.nrrd"),
        ("p{}.png", "mask_p{}.png"),
        ("p{}.nii", "p{}-liver-Label.nii"),
        ("p{}_ct.nii", "p{}_gt.nii"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("seg_study_{}.nii", "seg_study_{}_seg.nii"),
        ("p{}/imaging.nii.gz", "p{}/segmentation.nii.gz"),
        ("p{}/anat/t1.nii", "p{}/anat/liver_mask.nii"),
        ("p{}/images/a.png", "p{}/masks/b.png"),
        ("train/images/p{}.png", "train/labels/p{}.png"),
        ("images/training/p{}.png", "annotations/training/p{}.png"),
        ("train/p{}.jpg", "train_masks/p{}_mask.png"),
        ("training/p{}/ct.nii", "training/p{}/seg.nii"),
    ],
)
def test_usual_layouts(tree, found, image, label):
    pairs = [(image.format(1), label.format(1)), (image.format(12), label.format(12)), (image.format(2),)]
    held_out = [name.format(7).replace("train", "test") for name in (image, label) if "train" in name]
    assert sorted(found(tree(*(name for pair in pairs for name in pair), *held_out))) == sorted(pairs)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a_t1.nii a_t2.nii a_seg.nii", "label of a_t1 or of a_t2"),
        ("a.nii a_seg.nii a_mask.nii", "two labels of a"),
        ("a.nii b.nii c_mask.nii", r"c_mask\.nii, have no image"),
        ("images/a.nii masks/a.nii gt/a.nii", "may hold the labels"),
        ("t1/a.nii t2/a.nii masks/a.nii", "may hold the images"),
        ("a/t1.nii a/t2.nii b/t1.nii", "channels, visits or patients"),
        ("a/ct.nii b/mask.nii", r"mask\.nii, have no image"),
        ("images/a/ct.nii labels/a/ct.nii", "whose label"),
        ("val/a.nii test/b.nii", "no scans for training"),
        (" ".join(f"{case}_000{n}.nii" for case in "ab" for n in range(3)), "two patients, or two channels"),
        ("a_0000.nii a_0001.nii b_0000.nii b_0001.nii c_0000.nii", r"c has the channels \[0\]"),
    ],
)
def test_an_ambiguous_layout_is_refused(tree, names, cause):
    with pytest.raises(ValueError, match=cause):
        list_items(tree(*names.split()))


def test_channels_in_a_plain_folder_with_their_masks(tree, found):
    a, b = ([f"{case}_000{n}.nii" for n in (0, 1)] for case in "ab")
    assert found(tree(*a, *b, "a_seg.nii")) == [(a, "a_seg.nii"), (b,)]


def test_numbered_pictures_of_two_classes_are_not_channels(tree):
    assert len(list_items(tree(*(f"images/{kind}_{n:04d}.png" for kind in ("cyst", "node") for n in range(20))))) == 40


def test_a_random_id_is_no_label(tree):
    assert len(list_items(tree("x7gt2Qb.png", "k3aa9Zc.png", "brain_masked.png"))) == 3


def test_labels_come_before_masks_and_an_unread_twin_is_mentioned(tree, found, caplog):
    assert found(tree("images/a.nii", "drawn/a.nii")) == [("images/a.nii",)]
    assert "drawn is not read" in caplog.text
    assert found(tree("labels/a.nii", "masks/a.nii")) == [("images/a.nii", "labels/a.nii")]


def test_a_mask_among_dicom_slices(tree, series, found):
    series("a"), series("b")
    assert found(tree("a/mask.nii.gz")) == [("a", "a/mask.nii.gz"), ("b",)]


@pytest.mark.parametrize("label", ["masks/a.gif", "labels/final/a.png"])
def test_labels_that_cannot_be_read_are_mentioned(tree, found, caplog, label):
    assert found(tree("a.png", "b.png", label)) == [("a.png",), ("b.png",)]
    assert "is not read" in caplog.text
