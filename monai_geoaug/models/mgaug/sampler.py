"""One draw from the prior in numpy, tested equal to ``Network.draw``, whose overhead would show on a small image."""

import numpy as np

from monai_geoaug.models.mgaug.network import Network


class Sampler:
    def __init__(self, network: Network) -> None:
        self.sizes = network.sizes
        self.arrays = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        self.ends = self.arrays["shares"].cumsum()[:-1]
        parts = "inner", "inner_bias", "outer", "bias"
        self.beta, self.theta = ([self.arrays[f"{name}.{part}"] for part in parts] for name in ("beta", "theta"))

    def draw(self, rng: np.random.RandomState, mode: int | None) -> np.ndarray:
        sizes, arrays, ahead = self.sizes, self.arrays, self.sizes.epsilon + self.sizes.latent
        normal = rng.standard_normal(ahead + sizes.shape).astype(np.float32)
        z = self.ends.searchsorted(rng.random_sample()) if mode is None else mode
        mean, log_std = _perceptron(normal[: sizes.epsilon], *self.beta).reshape(2, sizes.modes, -1)[:, z]
        x = mean + np.exp(log_std) * normal[sizes.epsilon : ahead]
        # Not a matrix product, for which BLAS would start threads in every loader worker.
        variation = np.einsum("i,ij->j", x + _perceptron(x, *self.theta), arrays["basis"])
        return arrays["mean"] + arrays["scale"] * variation + arrays["residual"] * normal[ahead:]


def _perceptron(
    inputs: np.ndarray, inner: np.ndarray, inner_bias: np.ndarray, outer: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    return np.tanh(inputs @ inner + inner_bias) @ outer + bias
