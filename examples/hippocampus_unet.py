"""Train a small U-Net with geodesic augmentation, then predict with and without test-time augmentation.

    python examples/hippocampus_unet.py              # downloads the Decathlon's hippocampus task
    python examples/hippocampus_unet.py --data DIR   # DIR has imagesTr and labelsTr, or images and labels

Only a few scans keep their labels. The other training scans still teach the model how the anatomy varies.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.apps import DecathlonDataset
from monai.data import CacheDataset, DataLoader
from monai.inferers import Inferer, SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.metrics import DiceHelper
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, NormalizeIntensityd, RandScaleIntensityd
from monai.utils import set_determinism
from torch.utils.data import RandomSampler
from tqdm.auto import tqdm

from monai_geoaug import GeodesicSubspace, GeodesicTTAInferer, RandGeodesicDeformd

KEYS = ["image", "label"]
AFFINE: dict[str, Any] = {"rotate_range": (0.15,) * 3, "scale_range": (0.1,) * 3, "translate_range": (3,) * 3}
Files = list[dict[str, str]]

prepare = Compose([LoadImaged(KEYS), EnsureChannelFirstd(KEYS), NormalizeIntensityd("image")])


def labelled_scans(folder: Path | None, download_to: Path) -> Files:
    if folder is None:
        download_to.mkdir(parents=True, exist_ok=True)
        task = DecathlonDataset(download_to, "Task04_Hippocampus", "training", download=True, val_frac=0, cache_rate=0)
        return list(task.data)
    suffix = "Tr" if (folder / "imagesTr").is_dir() else ""
    pairs = [(image, folder / f"labels{suffix}" / image.name) for image in sorted(folder.glob(f"images{suffix}/[!.]*"))]
    files = [{"image": str(image), "label": str(label)} for image, label in pairs if label.exists()]
    if not files:
        raise SystemExit(f"{folder} needs imagesTr and labelsTr, or images and labels, with files of the same names.")
    return files


def train(labelled: Files, augment: Callable[..., Any], steps: int, device: torch.device) -> UNet:
    """A U-Net after this many batches of two. ``augment`` must give all samples one shape."""
    classes = 1 + int(max(prepare(item)["label"].max() for item in labelled))
    pipeline = [*prepare.transforms, augment, RandScaleIntensityd("image", 0.1, prob=0.5)]
    dataset = CacheDataset(labelled, Compose(pipeline), progress=False)
    loader = DataLoader(dataset, batch_size=2, sampler=RandomSampler(dataset, True, 2 * steps))
    network = UNet(3, 1, classes, (16, 32, 64), (2, 2), num_res_units=1).to(device)
    optimiser, loss = torch.optim.AdamW(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps, pct_start=0.1)
    for batch in tqdm(loader, "Training"):
        images, labels = (batch[key].as_tensor().to(device) for key in KEYS)
        optimiser.zero_grad()
        loss(network(images), labels).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


@torch.no_grad()
def dice(network: UNet, inferer: Inferer, held_out: Files, device: torch.device) -> float:
    """The mean over scans and structures."""
    measure, found = DiceHelper(include_background=False, apply_argmax=True, get_not_nans=False, reduction="mean"), []
    for scan in map(prepare, held_out):
        scores = inferer(scan["image"][None].to(device), network)
        found.append(torch.as_tensor(measure(scores, scan["label"][None].to(device))).item())
    return sum(found) / len(found)


def parse(description: str | None, labels: int, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder of scans; without it, the task is downloaded")
    parser.add_argument("--download-to", type=Path, default=Path("runs/decathlon"))
    parser.add_argument("--labels", type=int, default=labels, help="how many scans keep their labels")
    parser.add_argument("--unlabelled", type=int, default=40, help="the most scans to use without their labels")
    parser.add_argument("--held-out", type=int, default=20, help="how many scans to evaluate on")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--views", type=int, default=20)
    parser.add_argument("--size", type=int, nargs=3, default=(36, 52, 36), help="the network's input: multiples of 4")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(argv)


def split(args: argparse.Namespace) -> tuple[Files, Files, Files]:
    """The labelled, the unlabelled and the held-out scans."""
    files = labelled_scans(args.data, args.download_to)
    if min(args.labels, args.held_out, args.unlabelled) < 1 or len(files) <= args.labels + args.held_out:
        raise SystemExit(f"{len(files)} scans must make --labels, --held-out and --unlabelled, at least one of each.")
    others = files[args.labels : -args.held_out][: args.unlabelled]
    return files[: args.labels], [{"image": item["image"]} for item in others], files[-args.held_out :]


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = parse(__doc__, 5, argv)
    labelled, unlabelled, held_out = split(args)
    set_determinism(0)

    model = GeodesicSubspace.fit(labelled + unlabelled, device=args.device)
    augment = RandGeodesicDeformd(KEYS, model, prob=0.85, sharpen=True, spatial_size=args.size, **AFFINE)
    network = train(labelled, augment, args.steps, args.device)

    plain = SlidingWindowInferer(args.size, mode="gaussian")
    fused = GeodesicTTAInferer(model, activation="softmax", num_samples=args.views, inferer=plain)
    results = {}
    for name, inferer in {"plain": plain, "test-time augmentation": fused}.items():
        results[name] = dice(network, inferer, held_out, args.device)
        print(f"Dice, {name}: {results[name]:.3f}")
    return results


if __name__ == "__main__":
    main()
