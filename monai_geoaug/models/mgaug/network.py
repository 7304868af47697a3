"""The generative model (Hossain and Zhang, equations 5 to 8) and its recognition networks, for one template."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Gaussian(NamedTuple):
    """Independent normal variables along the last axis."""

    mean: Tensor
    log_std: Tensor

    def at(self, normal: Tensor) -> Tensor:
        """The draw that corresponds to standard normal values, differentiable in the mean and the deviation."""
        return torch.addcmul(self.mean, self.log_std.exp(), normal)


class Sizes(NamedTuple):
    shape: int
    momentum: int
    latent: int
    epsilon: int
    hidden: int
    modes: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Sizes:
        """Those of the network with this ``state_dict``."""
        (momentum, latent), (epsilon, hidden) = tensors[f"{prefix}readout"].shape, tensors[f"{prefix}beta.inner"].shape
        return cls(
            tensors[f"{prefix}mean"].numel(), momentum, latent, epsilon, hidden, tensors[f"{prefix}shares"].numel()
        )


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32)


class Perceptron(nn.Module):
    """One hidden layer, from (batch, inputs). It starts at zero: ``nn.Linear`` would draw from the global generator."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.inner, self.inner_bias = nn.Parameter(_zeros(inputs, hidden)), nn.Parameter(_zeros(hidden))
        self.outer, self.bias = nn.Parameter(_zeros(hidden, outputs)), nn.Parameter(_zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.bias, torch.addmm(self.inner_bias, inputs, self.inner).tanh(), self.outer)


class Network(nn.Module):
    """Shapes as ``shapes.packed`` makes them. ``docs/mgaug.md`` lists the tensors.

    The encoder and the decoder are a linear map each, which a small cohort can pin down, plus a perceptron.
    """

    mean: Tensor
    scale: Tensor
    projection: Tensor
    residual: Tensor
    shares: Tensor
    readout: Tensor
    readout_bias: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.psi_x = Perceptron(sizes.latent, sizes.hidden, 2 * sizes.latent)
        self.psi_epsilon = Perceptron(sizes.latent, sizes.hidden, 2 * sizes.epsilon)
        self.beta = Perceptron(sizes.epsilon, sizes.hidden, 2 * sizes.modes * sizes.latent)
        self.theta = Perceptron(sizes.latent, sizes.hidden, sizes.latent)
        self.basis = nn.Parameter(_zeros(sizes.latent, sizes.shape))
        for name in ("mean", "scale", "residual"):
            self.register_buffer(name, _zeros(sizes.shape))
        self.register_buffer("projection", _zeros(sizes.shape, sizes.latent))
        self.register_buffer("shares", _zeros(sizes.modes))
        self.register_buffer("readout", _zeros(sizes.momentum, sizes.latent))
        self.register_buffer("readout_bias", _zeros(sizes.latent))

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Network:
        """The frozen network with this ``state_dict``."""
        network = cls(Sizes.of(tensors))
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise ValueError("its network's tensors do not fit together") from error
        return network.requires_grad_(False)

    def copy(self, *, trainable: bool) -> Network:
        network = copy.deepcopy(self).requires_grad_(trainable)
        network.zero_grad()
        return network

    def coordinates(self, shapes: Tensor) -> Tensor:
        """(batch, latent) principal coordinates, which have unit variance over the cohort."""
        return (shapes - self.mean) @ self.projection

    def estimate(self, forces: Tensor) -> Tensor:
        """Those coordinates as far as the images alone tell them: q(v | J) in one pass."""
        return torch.addmm(self.readout_bias, forces, self.readout)

    def posterior(self, coordinates: Tensor) -> tuple[Gaussian, Gaussian]:
        """q(x | v) and q(epsilon | v) of section III-B."""
        shift, log_std = self.psi_x(coordinates).chunk(2, 1)
        return Gaussian(coordinates + shift, log_std), Gaussian(*self.psi_epsilon(coordinates).chunk(2, 1))

    def prior(self, epsilon: Tensor) -> Gaussian:
        """p(x | z, epsilon) of equation 7 for every mode z: (batch, modes, latent)."""
        return Gaussian(*self.beta(epsilon).view(len(epsilon), 2, self.sizes.modes, -1).unbind(1))

    def decode(self, x: Tensor) -> Tensor:
        """v_theta(x) of equation 8, with the pose."""
        return torch.addcmul(self.mean, self.scale, (x + self.theta(x)) @ self.basis)

    def draw(
        self,
        rng: np.random.RandomState,
        count: int = 1,
        *,
        mode: int | None = None,
        near: Tensor | None = None,
        noisy: bool = True,
    ) -> Tensor:
        """(count, length) shapes from the prior, from one of its modes, or from the posterior of shapes ``near``.

        Unless ``noisy``, they are the means of equation 8.
        """
        sizes = self.sizes
        normal = rng.standard_normal((count, sizes.epsilon + sizes.latent + sizes.shape)).astype(np.float32)
        epsilon, for_x, for_v = torch.from_numpy(normal).split_with_sizes([sizes.epsilon, sizes.latent, sizes.shape], 1)
        if near is not None:
            x = self.posterior(self.coordinates(near))[0].at(for_x)
        else:
            ends = self.shares.numpy().cumsum()[:-1]
            z = ends.searchsorted(rng.random_sample(count)) if mode is None else np.full(count, mode)
            rows = torch.from_numpy(np.arange(count) * sizes.modes + z)
            x = self.prior(epsilon).at(for_x[:, None]).flatten(0, 1).index_select(0, rows)
        return torch.addcmul(self.decode(x), self.residual, for_v) if noisy else self.decode(x)
