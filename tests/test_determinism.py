"""Without a card, check the operations of the kernels that CUDA runs against those that deterministic mode forbids."""

import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monai_geoaug import (
    GeodesicSubspace,
    JointSettings,
    MGAug,
    RegistrationSettings,
    TrainingSettings,
    kernels,
    propagate_labels,
    register,
    train_jointly,
)
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.models.mgaug.shapes import read

# From the docstring of torch.use_deterministic_algorithms, with what earlier releases forbade too.
FORBIDDEN = re.compile(
    r"(avg_pool3d|_?adaptive_\w+|fractional_\w+|upsample_\w*(linear|cubic)\w*|reflection_pad\w+|grid_sampler\w+"
    r"|_ctc_loss|_embedding_bag\w*)_backward\.|(max_unpool\w+|nll_loss\w*|put_?|histc|kthvalue|scatter_reduce_?"
    r"|index_reduce_?)\.|(nan)?median\.dim"
)
BRIEF = {"evaluations": (2,)}


class Offences(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        if FORBIDDEN.match(name) or (name.startswith("bincount") and len(args) > 1 and args[1] is not None):
            self.found.add(name.partition(".")[0])
        return operation(*args, **kwargs or {})


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setattr(kernels, "_backend", lambda *tensors: kernels.plain)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_forbidden_operations_are_noticed():
    values = torch.rand(1, 2, 4, 4, requires_grad=True)
    with Offences() as offences:
        read(values, torch.rand(1, 2, 3, 3)).sum().backward()
        torch.nn.functional.cross_entropy(values.flatten(1), torch.tensor([0]))
        values.median(0)
        torch.arange(3).bincount(torch.ones(3))
    assert offences.found == {"grid_sampler_2d_backward", "nll_loss_forward", "median", "bincount"}


@pytest.mark.usefixtures("deterministic")
def test_fits_and_propagation():
    scans = [phantom(seed, (24, 24), 3.0) for seed in range(3)]
    options = {"settings": RegistrationSettings(**BRIEF), "progress": False}
    scans[0]["label"][:, :2] = 9
    with Offences() as offences:
        GeodesicSubspace.fit(scans[:2], strategy="pairwise", lesion_labels=9, **options)
        for count in (1, 2):
            propagate_labels([*scans[:count], {"image": scans[2]["image"]}], ignore_label=9, **options)
    assert not offences.found


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("similarity", "shape"), [("lncc", (12, 12, 12)), ("ssd", (20, 20)), ("mi", (20, 20))])
def test_registration(similarity, shape):
    images = [phantom(seed, shape, 5.0)["image"] for seed in range(2)]
    with Offences() as offences:
        register(*images, settings=RegistrationSettings(similarity=similarity, **BRIEF))
    assert not offences.found


@pytest.mark.usefixtures("deterministic")
def test_mgaug_and_joint_learning():
    scans = [{**phantom(seed, (24, 24), 3.0), "kind": seed} for seed in range(2)]
    networks = {
        "segmentation": torch.nn.Conv2d(1, 4, 1),
        "classification": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24 * 24, 2)),
    }
    with Offences() as offences:
        model = MGAug.fit(
            scans, training=TrainingSettings(steps=1), settings=RegistrationSettings(**BRIEF), progress=False
        )
        for task, network in networks.items():
            adapted = train_jointly(
                model,
                network,
                scans,
                task=task,
                class_key="kind" if task == "classification" else None,
                optimizer=torch.optim.SGD(network.parameters(), 0.01),
                steps=2,
                settings=JointSettings(batch_size=2, network_steps=1, augmenter_steps=1),
                progress=False,
            )
            assert adapted.fingerprint != model.fingerprint
    assert not offences.found


@pytest.mark.parametrize("padding", ["border", "zeros", "reflection"])
@pytest.mark.parametrize("shape", [(5, 6), (4, 5, 6)])
def test_the_deterministic_reader_equals_grid_sample(request, padding, shape):
    values = torch.rand(2, 3, *shape, requires_grad=True)
    points = (torch.rand(2, len(shape), *[7] * len(shape)) * 10 - 2).requires_grad_()

    def results():
        found = read(values, points, padding)
        return found.detach(), *torch.autograd.grad(found.square().sum(), (values, points))

    expected = results()
    request.getfixturevalue("deterministic")
    for found, truth in zip(results(), expected, strict=True):
        np.testing.assert_allclose(found, truth, atol=1e-4, rtol=1e-4)
