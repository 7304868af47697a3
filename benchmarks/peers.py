"""The other libraries' deformations, each as a call on a dictionary of an image and its label."""

from collections.abc import Callable, Sequence
from typing import Any

from monai import transforms

from benchmarks.data import KEYS

Call = Callable[[dict[str, Any]], Any]
MODES = ["bilinear", "nearest"]


def in_monai(shape: Sequence[int], device: str | None = None) -> dict[str, Call]:
    dims = len(shape)
    if dims == 3:
        elastic = transforms.Rand3DElasticd(KEYS, (5, 7), (50, 150), prob=1, mode=MODES, device=device)
    else:
        elastic = transforms.Rand2DElasticd(KEYS, (20, 20), (1, 2), prob=1, mode=MODES, device=device)
    field_mode = "trilinear" if dims == 3 else "bilinear"
    return {
        "RandGridDistortiond": transforms.RandGridDistortiond(KEYS, prob=1, mode=MODES, device=device),
        "RandSmoothDeformd": transforms.RandSmoothDeformd(
            KEYS, shape, (6,) * dims, prob=1, field_mode=field_mode, grid_mode=MODES, device=device
        ),
        "MONAI elastic": elastic,
    }


def batchgenerators(shape: Sequence[int], *, crop: bool = False) -> Call:
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    transform = SpatialTransform(
        tuple(shape),
        [size // 2 for size in shape],
        random_crop=crop,
        p_elastic_deform=1,
        elastic_deform_scale=(0.1, 0.2),
        elastic_deform_magnitude=(3, 6),
        bg_style_seg_sampling=False,
        mode_seg="nearest",
    )
    return lambda item: transform(image=item["image"].as_tensor(), segmentation=item["label"].as_tensor())


def torchio() -> Call:
    import torchio as tio

    transform = tio.RandomElasticDeformation(max_displacement=3)

    def call(item: dict[str, Any]) -> Any:
        image, label = (item[key].as_tensor()[(..., None) if item[key].ndim == 3 else ...] for key in KEYS)
        return transform(tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label)))

    return call


def syn(moving: str, fixed: str) -> Callable[[str], Any]:
    """Register two files with ANTs SyN at its defaults, and return what carries a label file across."""
    import ants

    still = ants.image_read(fixed)
    maps = ants.registration(still, ants.image_read(moving), "SyN")["fwdtransforms"]
    return lambda label: ants.apply_transforms(still, ants.image_read(label), maps, "genericLabel").numpy()


def joint_fusion(labelled: Sequence[dict[str, str]], image: str, folder: str, **options: Any) -> Any:
    """An image's labels from SyN and ANTs' joint label fusion, which runs only near the warped labels."""
    import ants

    still, images, labels = ants.image_read(image).iMath("Normalize"), [], []
    for item in labelled:
        found = ants.registration(still, ants.image_read(item["image"]).iMath("Normalize"), "SyN")
        images.append(found["warpedmovout"])
        labels.append(
            ants.apply_transforms(still, ants.image_read(item["label"]), found["fwdtransforms"], "genericLabel")
        )
    mask = still.new_image_like((sum(label.numpy() for label in labels) > 0).astype("float32")).iMath("MD", 1)
    # It never chooses class 0 inside the mask, so the background becomes class 1.
    shifted = [label + 1 for label in labels]
    fused = ants.joint_label_fusion(still, mask, images, label_list=shifted, output_prefix=f"{folder}/", **options)
    return (fused["segmentation"].numpy() - 1).clip(min=0)
