import copy
import pickle

import numpy as np
import pytest
import torch

from benchmarks.mgaug_modes import cohort
from monai_geoaug import MGAug, TrainingSettings, load_model
from monai_geoaug.io import as_scan, storage
from monai_geoaug.registration.preparation import registration_image

pytestmark = pytest.mark.slow


def drawn(model, image):
    return model.sample(image, np.random.RandomState(0)).displacement()


def test_the_encoder_gives_most_of_an_unseen_scans_momentum(three_modes):
    images = cohort(1, (2, 2, 2)).images
    subjects, atlas = [registration_image(as_scan(image)) for image in images], three_modes.fitted.atlases[0]
    registered = atlas.register(subjects)
    guess = three_modes._first_guess(0, subjects, registered.poses)
    assert (guess - registered.momenta).norm() < 0.35 * registered.momenta.norm()


def test_a_fit_leaves_the_global_generators_alone_and_works_in_any_grad_mode(planted, quick):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]  # noqa: NPY002
    model = MGAug.fit(planted.images[:6], **quick)
    drawn(copy.deepcopy(model), planted.images[0])
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)  # noqa: NPY002
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            again = MGAug.fit(planted.images[:6], **quick)
            assert torch.equal(drawn(again, planted.images[0]), drawn(model, planted.images[0]))
        assert again.fingerprint == model.fingerprint


def test_the_networks_know_nothing_of_labels(files_2d, quick):
    guided, blind = (MGAug.fit(data, **quick) for data in (files_2d, [item["image"] for item in files_2d]))
    assert not torch.equal(guided.fitted.momenta(blind=False), blind.fitted.momenta(blind=False))
    torch.testing.assert_close(guided.networks[0].state_dict(), blind.networks[0].state_dict(), rtol=0, atol=0)


def test_a_saved_model_keeps_its_classes_modes_and_draws(by_class, classed, tmp_path):
    by_class.save(tmp_path / "model.safetensors")
    for model in (load_model(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(by_class))):
        assert model.num_modes == by_class.num_modes
        assert storage.checksum(model.kind, model.state())[:16] == by_class.fingerprint
        assert np.array_equal(model.modes, by_class.modes)
        assert torch.equal(drawn(model, classed[0]["image"]), drawn(by_class, classed[0]["image"]))


def test_a_file_whose_tensors_do_not_fit_is_refused(three_modes, tmp_path):
    state = three_modes.state()
    state.tensors["network.0.basis"] = state.tensors["network.0.basis"][:, 1:]
    storage.write(tmp_path / "model.safetensors", "mgaug", state)
    with pytest.raises(ValueError, match="not a valid model"):
        load_model(tmp_path / "model.safetensors")


def test_a_subset_is_fitted_with_the_same_recipe(planted, quick):
    model = MGAug.fit(planted.images[:8], num_modes=2, **quick)
    subset = model.subset(planted.images[:6], progress=False)
    assert (len(subset), subset.num_modes, subset.recipe) == (6, 2, model.recipe)


@pytest.mark.parametrize(("rows", "num_modes"), [((0, 1), "auto"), ((0, 1), 2), ((0, 0, 1, 1), 3)])
def test_tiny_and_repeated_cohorts_give_sound_draws(planted, quick, rows, num_modes):
    model = MGAug.fit([planted.images[n] for n in rows], num_modes=num_modes, template=planted.images[2], **quick)
    deformation = model.sample(planted.images[0], np.random.RandomState(0))
    assert deformation.displacement().abs().max() < 10
    assert deformation.jacobian_determinant().min() > 0


@pytest.mark.parametrize("num_modes", [0, 2.5, "best", True, 4])
def test_a_wrong_number_of_modes_is_named(planted, quick, num_modes):
    with pytest.raises(ValueError, match="num_modes"):
        MGAug.fit(planted.images[:3], num_modes=num_modes, **quick)


@pytest.mark.parametrize("setting", [{"steps": -1}, {"batch_size": 0}, {"noise": 0}, {"learning_rate": float("nan")}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        TrainingSettings(**setting)
