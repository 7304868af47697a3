"""Train a 2D network on slices of thick-slice volumes, which a 3D model deforms within their planes.

python examples/slices_2d.py DATA, where DATA has images/ and labels/, such as cardiac short-axis stacks.
"""

import argparse

import torch
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, LoadImaged, NormalizeIntensityd, SqueezeDimd

from monai_geoaug import GeodesicSubspace, RandGeodesicCropd
from monai_geoaug.io import list_items

KEYS = ["image", "label"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--classes", type=int, default=4, help="with the background")
    parser.add_argument("--size", type=int, default=128, help="the side of a slice, in pixels")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(arguments)

    files = list_items(args.data)
    model = GeodesicSubspace.fit(files)
    pipeline = Compose(
        [
            LoadImaged(KEYS, ensure_channel_first=True),
            NormalizeIntensityd("image"),
            # A patch one slice deep. Each is under a deformation of its own, and only its pixels are resampled.
            RandGeodesicCropd(KEYS, model, spatial_size=(args.size, args.size, 1), num_samples=4, in_plane=True),
            SqueezeDimd(KEYS, dim=-1),
        ]
    )
    labelled = CacheDataset([item for item in files if "label" in item], pipeline)
    network = UNet(2, 1, args.classes, channels=(16, 32, 64), strides=(2, 2))
    optimizer, criterion = torch.optim.Adam(network.parameters(), 3e-3), DiceCELoss(to_onehot_y=True, softmax=True)
    losses = []
    for epoch in range(args.epochs):
        for batch in DataLoader(labelled, batch_size=2, shuffle=True):
            optimizer.zero_grad()
            loss = criterion(network(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
        print(f"Epoch {epoch + 1}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
