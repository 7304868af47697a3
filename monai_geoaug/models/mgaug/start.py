"""A warm start in closed form, from the registered shapes. From random weights a small cohort's modes collapse."""

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.models.mgaug import mixture
from monai_geoaug.models.mgaug.network import Network, Sizes
from monai_geoaug.models.mgaug.settings import TrainingSettings

_TINY = 1e-7  # A displacement, as a share of the anatomy's size, that is only rounding.
_POSTERIOR_WIDTH = 0.1  # As a share of a mode's.
_RIDGES = np.logspace(-3, 3, 13)


def _ridge(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the bias of the ridge regression with the least leave-one-out error. Outputs have mean zero."""
    centre, scale = inputs.mean(0), inputs.std(0) + 1e-12
    left, values, right = np.linalg.svd((inputs - centre) / scale, full_matrices=False)
    along = left.T @ outputs

    def error(ridge: float) -> float:
        kept = values**2 / (values**2 + ridge)
        leverage = np.square(left) @ kept + 1 / len(inputs)
        return float(np.square((outputs - left * kept @ along) / (1 - leverage)[:, None]).sum())

    ridge = min(_RIDGES * len(inputs), key=error)
    weights = right.T * (values / (values**2 + ridge)) @ along / scale[:, None]
    return weights, -centre @ weights


def warm_start(
    shapes: Tensor,
    forces: Tensor,
    displacement_scales: Tensor,
    num_modes: int | None,
    settings: TrainingSettings,
    rng: np.random.Generator,
) -> Network:
    """The network whose x is the shapes' principal coordinates, and whose prior is their Gaussian mixture.

    Args:
        shapes: (scans, length).
        forces: what the encoder sees of each scan's image.
        displacement_scales: (length,) weights under which shapes are compared.
        num_modes: None chooses it on held-out scans.
        settings: the network's sizes.
        rng: for the clustering and the hidden layers.
    """
    count, mean = len(shapes), shapes.mean(0)
    centred, weights = (shapes - mean).double().numpy(), displacement_scales.double().numpy()
    latent = min(settings.latent_size, count // 2, shapes.shape[1])
    left, values, right = np.linalg.svd(centred * weights / np.sqrt(count), full_matrices=False)
    spread, axes = np.maximum(values[:latent], _TINY), right[:latent]
    principal = left[:, :latent] * values[:latent] * np.sqrt(count)

    points = mixture.leading(principal)
    membership = mixture.memberships(points, num_modes or mixture.choose_count(points, settings.max_modes, rng), rng)
    # The prior's covariances are diagonal, so turn x to the axes along which the modes' average one is.
    modes = mixture.Mixture.of(principal / spread, membership)
    pooled = np.tensordot(modes.shares, modes.covariances, 1)
    # Most of its eigenvalues are equal. The ramp settles their axes, which rounding would otherwise pick.
    turn = np.linalg.eigh(pooled + np.diag(np.linspace(0, 0.01, latent)))[1]
    log_stds = np.log(np.einsum("ia,cij,ja->ca", turn, modes.covariances, turn)) / 2
    x = principal / spread @ turn

    basis, scale = x.T @ centred / count, centred.std(0) + 1e-12
    directions = basis[:, : forces.shape[1]].T
    readout, readout_bias = _ridge(forces.double().numpy() @ directions, x)
    sizes = Sizes(len(mean), forces.shape[1], latent, settings.epsilon_size, settings.hidden_size, len(modes.shares))
    tensors = Network(sizes).state_dict()
    found = {
        "mean": mean.numpy(),
        "scale": scale,
        "basis": basis / scale,
        "projection": (axes * weights).T / spread @ turn,
        "shares": modes.shares,
        "readout": directions @ readout,
        "readout_bias": readout_bias,
        "beta.bias": np.stack([modes.means @ turn, log_stds]).ravel(),
        "psi_x.bias": np.concatenate([np.zeros(latent), modes.shares @ log_stds + np.log(_POSTERIOR_WIDTH)]),
        # With both at zero, neither epsilon's encoder nor the prior would have a gradient towards using it.
        "psi_epsilon.outer": rng.normal(0, 0.3 / np.sqrt(sizes.hidden), (sizes.hidden, 2 * sizes.epsilon)),
    }
    for name, tensor in tensors.items():
        if name.endswith((".inner", ".inner_bias")):
            found[name] = rng.normal(0, len(tensor) ** -0.5, tensor.shape)
    return Network.of({**tensors, **{name: torch.from_numpy(array) for name, array in found.items()}})
