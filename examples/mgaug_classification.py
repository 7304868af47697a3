"""Classify handwritten digits from a few examples, with MGAug frozen and with MGAug learning jointly.

    python examples/mgaug_classification.py mnist_5k.csv.gz

Each row of the file has a digit's 784 pixels, from 0 to 255, and then its class.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from monai_geoaug import JointSettings, MGAug, train_jointly


def small_cnn(classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, classes)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("digits", help="a CSV file, which may be gzipped")
    parser.add_argument("--count", type=int, default=20, help="training digits a class; the rest are the test set")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args(argv)

    rows = np.loadtxt(arguments.digits, np.uint8, delimiter=",")
    images, classes = torch.tensor(rows[:, :-1]).view(-1, 1, 28, 28) / 255, torch.tensor(rows[:, -1]).long()
    chosen = np.concatenate([np.flatnonzero(classes == digit)[: arguments.count] for digit in classes.unique()])
    train = [{"image": images[n], "label": int(classes[n])} for n in chosen]
    test = np.setdiff1d(np.arange(len(rows)), chosen)

    model = MGAug.fit(train, class_key="label")
    joint = JointSettings(batch_size=32, t_range=(-1, 2), translate_range=(2, 2), padding_mode="zeros")
    scores = {}
    for name, settings in {"frozen": replace(joint, augmenter_steps=0), "joint": joint}.items():
        torch.manual_seed(0)
        network = small_cnn(int(classes.max()) + 1)
        optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
        train_jointly(
            model,
            network,
            train,
            task="classification",
            optimizer=optimizer,
            scheduler=scheduler,
            steps=arguments.steps,
            settings=settings,
        )
        with torch.no_grad():
            scores[name] = (network.eval()(images[test]).argmax(1) == classes[test]).float().mean().item()
        print(f"Accuracy with MGAug {name}: {scores[name]:.2%}")
    return scores


if __name__ == "__main__":
    main()
