"""Appearance from a learned residual, as in Brainstorm: the variant that Shen et al. call Fluid-Aug."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.networks.nets import UNet
from torch import Tensor

from monai_geoaug import Model, RandGeodesicAppearanced

_STEPS = 150
_SMOOTHNESS = 0.5
_MOST_SCANS = 40


def _roughness(residual: Tensor, label: Tensor) -> Tensor:
    """The residual's squared gradient, except across the labels' boundaries."""
    return torch.stack([(residual.diff(dim=n).square() * (label.diff(dim=n) == 0)).mean() for n in (1, 2, 3)]).sum()


def restyled(scan: Mapping[str, Any], model: Model, unlabelled: list[Any], seed: int) -> list[dict[str, Any]]:
    """The labelled scan, plus the residual that a network predicts towards each unlabelled one in its frame."""
    how: dict[str, Any] = {"t_range": (0, 0), "appearance_prob": 1, "mask": False, "progress": False}
    carry = RandGeodesicAppearanced("image", model, 1, unlabelled=unlabelled, **how).set_random_state(seed)
    own, label = scan["image"].as_tensor(), scan["label"].as_tensor()
    others = [carry(scan)["image"].as_tensor() for _ in range(min(2 * len(unlabelled), _MOST_SCANS))]
    torch.manual_seed(seed)
    network = UNet(3, 2, 1, (8, 16), (2,), num_res_units=1)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)

    def residual(other: Tensor) -> Tensor:
        # An odd side comes back one voxel longer.
        return network(torch.cat([own, other])[None])[0, :, : own.shape[1], : own.shape[2], : own.shape[3]]

    for step in range(_STEPS):
        other = others[step % len(others)]
        found = residual(other)
        optimiser.zero_grad()
        ((own + found - other).square().mean() + _SMOOTHNESS * _roughness(found, label)).backward()
        optimiser.step()
    with torch.no_grad():
        return [{**scan, "image": scan["image"] + residual(other)} for other in others]
