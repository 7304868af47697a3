from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal, kl_divergence

from monai_geoaug import kernels
from monai_geoaug.io import as_scan
from monai_geoaug.models.mgaug.elbo import divergences
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.models.mgaug.network import Network, Sizes
from monai_geoaug.models.mgaug.sampler import Sampler
from monai_geoaug.registration.preparation import registration_image

pytestmark = pytest.mark.slow


def normal(gaussian):
    return Independent(Normal(gaussian.mean, gaussian.log_std.exp()), 1)


def randn(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape)).float()


@pytest.fixture
def network():
    """Random weights, under which the modes overlap and depend on epsilon."""
    network, rng = Network(Sizes(shape=7, momentum=3, latent=3, epsilon=2, hidden=8, modes=4)), np.random.default_rng(0)
    tensors = {name: 0.25 * randn(rng, *tensor.shape) for name, tensor in network.state_dict().items()}
    return Network.of({**tensors, "shares": torch.tensor([0.4, 0.3, 0.2, 0.1])})


def test_the_kl_terms_agree_with_torch_distributions(network):
    rng = np.random.default_rng(1)
    q_x, q_epsilon = network.posterior(randn(rng, 5, 3))
    x, epsilon = q_x.at(randn(rng, 5, 3)), q_epsilon.at(randn(rng, 5, 2))
    found = divergences(network, q_x, q_epsilon, x, epsilon)

    prior = normal(network.prior(epsilon))
    z = Categorical(logits=prior.log_prob(x[:, None]) + network.shares.log())
    each = kl_divergence(normal(type(q_x)(q_x.mean[:, None], q_x.log_std[:, None])).expand((5, 4)), prior)
    assert z.probs.max() < 0.99
    torch.testing.assert_close(found.x, (z.probs * each).sum(1))
    torch.testing.assert_close(found.epsilon, kl_divergence(normal(q_epsilon), Independent(Normal(0 * epsilon, 1), 1)))
    torch.testing.assert_close(found.z, kl_divergence(z, Categorical(network.shares)))


def test_draws_follow_equations_5_to_8(network):
    count, rng = 40_000, np.random.default_rng(2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        modes = Categorical(network.shares.expand(count, -1))
        x = MixtureSameFamily(modes, normal(network.prior(randn(rng, count, 2)))).sample()
    expected = network.decode(x) + network.residual * randn(rng, count, 7)
    drawn = network.draw(np.random.RandomState(0), count)
    torch.testing.assert_close(drawn.mean(0), expected.mean(0), atol=0.015, rtol=0)
    torch.testing.assert_close(drawn.T.cov(), expected.T.cov(), atol=0.005, rtol=0.05)


@pytest.mark.parametrize("mode", [None, 2])
def test_the_fast_sampler_equals_the_network(network, mode):
    fast, plain = np.random.RandomState(0), np.random.RandomState(0)
    for _ in range(20):
        np.testing.assert_allclose(Sampler(network).draw(fast, mode), network.draw(plain, mode=mode)[0], atol=1e-6)


def test_with_squared_differences_the_image_term_is_equation_11(three_modes, planted):
    atlas, tie = three_modes.fitted.atlases[0], three_modes.member(0)
    likelihood = Likelihood(replace(atlas, settings=replace(atlas.settings, similarity="ssd")))
    scans = likelihood.observe(
        [registration_image(as_scan(planted.images[0]))], torch.tensor(tie.pose[None]), tie.momenta
    )
    image, _ = likelihood.terms(scans, scans.shapes, 0.02, 4)

    pull = atlas.space.as_map(atlas.space.shoot(tie.momenta, 4).inverse[0])
    warped = kernels.sample(
        kernels.Source(atlas.template.image.values), atlas.template.image.map_grid(likelihood.grid, pull)
    )
    expected = ((warped - scans.images).square() * scans.weights).sum() / (2 * 0.02**2)
    assert image.item() == pytest.approx(expected.item(), rel=0.01)


def test_the_image_term_prefers_the_scans_own_pose_and_momentum(three_modes, planted):
    likelihood, tie = Likelihood(three_modes.fitted.atlases[0]), three_modes.member(0)
    scans = likelihood.observe(
        [registration_image(as_scan(planted.images[0]))], torch.tensor(tie.pose[None]), tie.momenta
    )
    no_pose, no_momentum = scans.shapes.clone(), scans.shapes.clone()
    no_pose[:, -4:], no_momentum[:, :-4] = 0, 0
    own, *others = (likelihood.terms(scans, shapes, 0.02, 2)[0] for shapes in (scans.shapes, no_pose, no_momentum))
    assert own < min(others) - 100
