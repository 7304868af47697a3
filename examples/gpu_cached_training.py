"""Train a U-Net with the data cached on the GPU, on deformed patches cut straight from the cached volumes.

    python examples/gpu_cached_training.py              # on generated phantoms
    python examples/gpu_cached_training.py --data DIR   # on DIR/images and DIR/labels, with matching file names

Without a GPU it runs on the CPU.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import (
    Compose,
    EnsureChannelFirstd,
    EnsureTyped,
    FgBgToIndicesd,
    LoadImaged,
    NormalizeIntensityd,
    Orientationd,
    RandFlipd,
    RandShiftIntensityd,
    SelectItemsd,
)
from monai.utils import set_determinism

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, RandGeodesicCropd
from monai_geoaug.io.phantoms import write_phantoms

KEYS = ["image", "label"]


def labelled_scans(folder: Path) -> list[dict[str, str]]:
    pairs = [(image, folder / "labels" / image.name) for image in sorted(folder.glob("images/[!.]*"))]
    files = [{"image": str(image), "label": str(label)} for image, label in pairs if label.exists()]
    if not files:
        raise SystemExit(f"{folder} needs the folders images and labels, with files of the same names in both.")
    return files


def train(files: list[dict[str, str]], device: torch.device, epochs: int, patch: int) -> list[float]:
    """Fit a model of deformations and train with it. Returns each epoch's mean loss."""
    model = GeodesicSubspace.fit(files, device=device)
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    cached = [
        LoadImaged(KEYS),
        EnsureChannelFirstd(KEYS),
        Orientationd(KEYS, axcodes="RAS", labels=None),
        NormalizeIntensityd("image"),
        FgBgToIndicesd("label"),
        # The tie stands in for the metadata that the next step drops. It stays on the host.
        GeodesicAlignd(KEYS, model),
        EnsureTyped(KEYS, device=device, track_meta=False),
    ]
    random = [
        RandGeodesicCropd(KEYS, model, spatial_size=patch, num_samples=4, rotate_range=[0.2] * 3, **indices),
        # Without metadata, every other spatial transform comes after the geodesic one.
        RandFlipd(KEYS, prob=0.5, spatial_axis=0),
        RandShiftIntensityd("image", offsets=0.1, prob=0.5),
        SelectItemsd(KEYS),
    ]
    dataset = CacheDataset(files, Compose(cached + random), copy_cache=False)
    loader = ThreadDataLoader(dataset, batch_size=2, shuffle=True, num_workers=0)

    classes = 1 + max(int(LoadImaged("label")(item)["label"].max()) for item in files)
    network = UNet(model.dims, 1, classes, channels=(8, 16, 32), strides=(2, 2), num_res_units=1).to(device)
    optimiser, criterion = torch.optim.Adam(network.parameters(), 1e-2), DiceCELoss(to_onehot_y=True, softmax=True)

    set_track_meta(False)  # Only now: filling the cache needed the affines.
    history = []
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            optimiser.zero_grad()
            loss = criterion(network(batch["image"]), batch["label"])
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        history.append(torch.stack(losses).mean().item())
        print(f"epoch {epoch + 1}: loss {history[-1]:.3f}")
    return history


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="one-channel scans; by default, phantoms")
    parser.add_argument("--scans", type=int, default=8, help="how many scans to use")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--patch", type=int, default=32, help="a patch's side in voxels, a multiple of 4")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    set_determinism(0)
    with tempfile.TemporaryDirectory() as scratch:
        files = labelled_scans(options.data) if options.data else write_phantoms(scratch, options.scans)
        return train(files[: options.scans], torch.device(options.device), options.epochs, options.patch)


if __name__ == "__main__":
    main()
