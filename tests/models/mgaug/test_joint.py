import numpy as np
import pytest
import torch
from monai.transforms import ScaleIntensityd
from torch import nn

from monai_geoaug import JointSettings, MGAug, load_model, train_jointly
from monai_geoaug.augment.affine_ranges import AffineRanges
from monai_geoaug.augment.integration import Draw, integrate
from monai_geoaug.training.trainable_model import spread
from monai_geoaug.training.warping import applied_voxels, shown_voxels

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def classifier(outputs=2):
    return nn.Sequential(nn.AvgPool2d(4), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(100, outputs))


def trained(model, network, data, *, task="classification", steps=20, loss=None, transform=None, **settings):
    arguments = {"optimizer": torch.optim.Adam(network.parameters(), 0.02), "loss": loss, "transform": transform}
    settings = JointSettings(**{"batch_size": 8, "network_steps": 5, "augmenter_steps": 2, **settings})
    return train_jointly(model, network, data, task=task, steps=steps, settings=settings, progress=False, **arguments)


def test_the_differentiable_map_is_the_one_that_transforms_apply(any_dims):
    model, rng = any_dims, np.random.RandomState(0)
    ties, motion = [model.member(n) for n in range(3)], AffineRanges((0.2,) * 3, (0.1,) * 3, (3,) * 3)
    targets = model.draw_shapes(ties, rng)
    requests = [
        Draw(None, model.path_to(tie, target, t), tie.view, motion.draw(rng, tie.view))
        for tie, target, t in zip(ties, targets, (1, -0.5, 0.7), strict=True)
    ]
    exact = applied_voxels([outcome.deformation for outcome in integrate(requests)])
    assert (shown_voxels(requests, targets) - exact).norm(dim=1).mean() < 0.05
    assert (shown_voxels(requests, targets.roll(1, 0)) - exact).norm(dim=1).mean() > 0.25


@pytest.fixture(scope="module", params=["files_2d", "files"])
def any_dims(request, quick):
    return MGAug.fit(request.getfixturevalue(request.param)[:4], **quick)


def test_classification_trains_the_network_and_returns_a_frozen_model(by_class, classed, tmp_path):
    network, before = classifier(), by_class.networks[0].basis.clone()
    model = trained(by_class, network, classed, steps=40)
    assert network[1].num_batches_tracked == 40
    guesses = network.eval()(torch.stack([item["image"] for item in classed])).argmax(1)
    assert guesses.tolist() == [item["label"] for item in classed]
    assert torch.equal(by_class.networks[0].basis, before)
    assert not any(parameter.requires_grad for own in model.networks for parameter in own.parameters())
    model.save(tmp_path / "joint.safetensors")
    assert load_model(tmp_path / "joint.safetensors").fingerprint == model.fingerprint != by_class.fingerprint
    assert model.sample(classed[0]["image"], np.random.RandomState(0)).jacobian_determinant().min() > 0


def test_no_augmenter_steps_leave_the_model_as_it_was(by_class, classed):
    assert trained(by_class, classifier(), classed, augmenter_steps=0).fingerprint == by_class.fingerprint


def test_samples_are_sharpened_and_given_detail(by_class, classed):
    def first_batch(**settings):
        network, seen = classifier(), []
        network.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
        trained(by_class, network, classed[:1], steps=6, batch_size=1, **settings)
        return seen[0]

    plain, sharp, detailed = first_batch(), first_batch(sharpen=True), first_batch(detail=1)
    assert sharp.diff().abs().max() > 1.02 * plain.diff().abs().max()
    assert (detailed - plain).abs().max() > 0.1 * plain.max()


class Watcher(nn.Module):
    """Its output is the image, less the cohort's mean: a task whose loss is least where nothing varies."""

    def __init__(self, images):
        super().__init__()
        self.mean, self.gain = torch.stack(images).mean(0), nn.Parameter(torch.zeros(()))

    def forward(self, images):
        return (images - self.mean + 0 * self.gain).flatten(1)


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [({"spread": (0.01, 9)}, 0, 0.7), ({}, 0.899, 0.95), ({"adversarial": True}, 1.2, 1.501)],
    ids=["unguarded", "guarded", "adversarial"],
)
def test_the_tasks_gradient_moves_the_augmenter_and_the_guard_holds_it(
    three_modes, classed, planted, settings, low, high
):
    network, strong = Watcher(planted.images), {"task_weight": 1e5, "learning_rate": 0.01, "augmenter_steps": 8}
    model = train_jointly(
        three_modes,
        network,
        classed,
        class_key="label",
        task="classification",
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
        steps=4,
        loss=lambda outputs, _: outputs.square().sum(1).mean(),
        settings=JointSettings(batch_size=8, network_steps=1, **strong, **settings),
        progress=False,
    )
    assert low < spread(model, 0) / spread(three_modes, 0) < high


def test_segmentation_moves_labels_with_images_and_uses_unlabelled_scans(any_dims, request):
    files = request.getfixturevalue("files_2d" if any_dims.dims == 2 else "files")
    data, seen = [*files[:2], *({"image": item["image"]} for item in files[2:4])], []

    def loss(logits, shares):
        # In a phantom, class 2 is the brightest and class 3 the darkest.
        image = network.seen[:, 0].detach()
        seen.append((shares.requires_grad, [(image * shares[:, n]).sum() / shares[:, n].sum() for n in (2, 3)]))
        return nn.functional.cross_entropy(logits, shares)

    network = (nn.Conv2d if any_dims.dims == 2 else nn.Conv3d)(1, 4, 1)
    network.register_forward_pre_hook(lambda module, inputs: setattr(module, "seen", inputs[0]))
    arguments = {"task": "segmentation", "steps": 6, "batch_size": 2, "transform": ScaleIntensityd("image")}
    trained(any_dims, network, data, loss=loss, translate_range=(9, 9, 9), **arguments)
    assert [tracked for tracked, _ in seen] == [False] * 5 + [True] * 2 + [False]
    assert all(bright > 0.7 and dark < 0.25 for _, (bright, dark) in seen)
    assert trained(any_dims, network, data, **arguments).fingerprint != any_dims.fingerprint


def test_a_scan_that_failed_in_the_fit_is_used_as_it_is(classed, quick):
    data = [*classed[:12], {"image": torch.rand(1, 40, 40), "label": 1}]
    with pytest.warns(UserWarning, match="registered poorly"):
        model = MGAug.fit(data, class_key="label", **quick)
    with pytest.warns(UserWarning, match=r"data\[12\] first, could not be registered"):
        trained(model, classifier(), data, steps=6)


def test_wrong_arguments_are_named(by_class, three_modes, classed, planted):
    with pytest.raises(ValueError, match="has 1 output"):
        trained(by_class, classifier(1), classed)
    with pytest.raises(ValueError, match="needs a class_key"):
        trained(three_modes, classifier(), planted.images)
    with pytest.raises(ValueError, match="Add labelled scans"):
        trained(three_modes, classifier(), planted.images, task="segmentation")
    with pytest.raises(ValueError, match="task must be"):
        trained(by_class, classifier(), classed, task="detection")
    with pytest.raises(ValueError, match="spread"):
        JointSettings(spread=(0, 1))
    with pytest.raises(TypeError, match=r"MGAug\.fit"):
        trained("brain-t1", classifier(), classed)
