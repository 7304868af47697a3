"""The negated variational bound (Hossain and Zhang, equation 14), which training minimises."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from monai_geoaug.models.mgaug.likelihood import Likelihood, Observations
from monai_geoaug.models.mgaug.network import Gaussian, Network


class Divergences(NamedTuple):
    """The three KL terms of equation 14, in its order, each (batch,)."""

    x: Tensor
    epsilon: Tensor
    z: Tensor


def kl(q: Gaussian, p: Gaussian) -> Tensor:
    ratio, distance = q.log_std - p.log_std, (q.mean - p.mean) * (-p.log_std).exp()
    return (((2 * ratio).exp() + distance.square() - 1) / 2 - ratio).sum(-1)


def log_responsibilities(prior: Gaussian, shares: Tensor, x: Tensor) -> Tensor:
    """log p(z | x, epsilon) of section III-B: (batch, modes)."""
    distance = (x[:, None] - prior.mean) * (-prior.log_std).exp()
    return (shares.log() - (distance.square() / 2 + prior.log_std).sum(-1)).log_softmax(1)


def divergences(network: Network, q_x: Gaussian, q_epsilon: Gaussian, x: Tensor, epsilon: Tensor) -> Divergences:
    """Exact in z. The expectations over x and epsilon are estimated at one draw of each."""
    prior, zeros = network.prior(epsilon), torch.zeros_like(epsilon)
    log_z = log_responsibilities(prior, network.shares, x)
    return Divergences(
        x=(log_z.exp() * kl(Gaussian(q_x.mean[:, None], q_x.log_std[:, None]), prior)).sum(1),
        epsilon=kl(q_epsilon, Gaussian(zeros, zeros)),
        z=(log_z.exp() * (log_z - network.shares.log())).sum(1),
    )


def likeliest_modes(network: Network, shapes: Tensor) -> Tensor:
    q_x, q_epsilon = network.posterior(network.coordinates(shapes))
    return log_responsibilities(network.prior(q_epsilon.mean), network.shares, q_x.mean).argmax(1)


class Loss(nn.Module):
    """The image term, the velocity's regularity and the KL terms, for each of a batch of observed scans.

    The paper's printed loss adds the bound, which is to be maximised, and has its image term twice.
    """

    def __init__(self, network: Network, likelihood: Likelihood, noise: float, steps: int) -> None:
        super().__init__()
        self.network, self.likelihood, self.noise, self.steps = network, likelihood, noise, steps
        self.normals = network.sizes.latent + network.sizes.epsilon

    def forward(self, scans: Observations, normal: Tensor) -> Tensor:
        """``normal`` is (batch, self.normals) standard normal values."""
        network = self.network
        q_x, q_epsilon = network.posterior(network.coordinates(scans.shapes))
        x, epsilon = q_x.at(normal[:, : network.sizes.latent]), q_epsilon.at(normal[:, network.sizes.latent :])
        image, regularity = self.likelihood.terms(scans, network.decode(x), self.noise, self.steps)
        return image + regularity + sum(divergences(network, q_x, q_epsilon, x, epsilon))
