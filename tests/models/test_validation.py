"""Model files that lie, under a true checksum."""

import copy
import functools
import json
import math
import random
import resource
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from monai_geoaug import GeodesicSubspace, JointSettings, MGAug, TrainingSettings, load_model, train_jointly
from monai_geoaug.geometry.provenance import PlacementError
from monai_geoaug.io import read_image, storage

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "released" / "1"
ROUNDS = 100
NUMBERS = [0, -1, 1, 2, 1e-30, 1e-6, 0.01, 50, 900, 10**6, 10**11, 1e30, math.nan, math.inf]
VALUES = [*NUMBERS, 10**400, None, True, "", "text", [], [[]], [1], [4000] * 3, {}, {"kind": 1}]
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32, torch.float64]


def places(node):
    """Each container within a configuration, with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutate_config(config, rng):
    node, key = rng.choice(list(places(config)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(VALUES))


def mutate_tensor(tensors, rng):
    name = rng.choice(sorted(tensors))
    tensor, number = tensors.pop(name), torch.tensor(rng.choice(NUMBERS), dtype=torch.float64)
    axis, spot = rng.randrange(tensor.ndim), torch.arange(tensor.numel()) == rng.randrange(tensor.numel() or 1)
    changes = [
        tensor.narrow(axis, 0, rng.randint(0, tensor.shape[axis])),
        torch.cat([tensor, tensor], axis),
        tensor.sum(axis).to(tensor.dtype),
        tensor[None],
        tensor.to(rng.choice(DTYPES)),
        tensor.new_empty([0 if n == axis else 2000 for n in range(tensor.ndim)]),
        *[(tensor * number).to(tensor.dtype), tensor.where(~spot.view(tensor.shape), number.to(tensor.dtype))] * 4,
    ]
    if rng.random() < 0.95:
        tensors[name] = rng.choice(changes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*shortened")
@pytest.mark.parametrize("name", ["atlas", "pairwise", "mgaug", "statistics", "random"])
def test_a_mutated_file_is_refused_or_draws(name, tmp_path):
    kind, original, _ = storage.read(RELEASED / f"{name}.safetensors")
    scan, path, rng = read_image(RELEASED / "scan.nii.gz"), tmp_path / "mutant.safetensors", random.Random(name)
    # Tying is a registration for this kind alone, so most of its mutants borrow the original's.
    tie, refusals, draws = load_model(RELEASED / f"{name}.safetensors").tie(scan), [], 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(ROUNDS):
        state = copy.deepcopy(original)
        mutate_tensor(state.tensors, rng) if state.tensors and rng.random() < 0.6 else mutate_config(state.config, rng)
        storage.write(path, kind, state)
        try:
            model = load_model(path)
        except ValueError as error:
            refusals.append(str(error))
            continue
        try:
            own = replace(tie, model=model.fingerprint) if name == "statistics" and draws % 8 else None
            deformation = model.sample(scan, np.random.RandomState(0), tie=own)
        except PlacementError:  # It no longer knows the scan, or where it lies.
            continue
        except RuntimeError as error:  # Its maps and momenta are each plausible, but do not belong together.
            if "tie is damaged" not in str(error):
                raise
            continue
        assert deformation(scan).isfinite().all()
        draws += 1
    assert all(message.startswith(f"{path} is not a valid model") for message in refusals)
    assert len(refusals) > ROUNDS / 3
    assert draws
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak + 500_000  # In kB.


def hollow(tensor):
    return tensor[..., :0]


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("atlas", "scans.maps", hollow, "scans.maps has the shape"),
        ("atlas", "scans.momenta", lambda values: values / 0, "scans.momenta spans"),
        ("atlas", "scans.groups", lambda values: values + 1, "scans.groups spans 1 to 1"),
        ("atlas", "scans.poses", torch.zeros_like, "scans.poses is singular"),
        ("atlas", "scans.targets", torch.zeros_like, "fewer than two"),
        ("atlas", "scans.view_shapes", lambda values: values * 10**5, "out of all proportion"),
        ("pairwise", "scans.pair_partners", lambda values: values * torch.nan, "without a partner"),
        ("statistics", "modes.momenta", torch.Tensor.long, "modes.momenta is torch.int64"),
        ("mgaug", "network.0.beta.inner", lambda values: values.new_empty(0, 10**9), "hidden=1000000000"),
        ("mgaug", "network.0.beta.bias", lambda values: values + 500, "huge or not finite"),
    ],
)
def test_the_cause_is_named(name, tensor, change, cause, tmp_path):
    kind, state, _ = storage.read(RELEASED / f"{name}.safetensors")
    state.tensors[tensor] = change(state.tensors[tensor])
    storage.write(tmp_path / "liar", kind, state)
    with pytest.raises(ValueError, match=f"liar is not a valid model: .*{cause}"):
        load_model(tmp_path / "liar")


@pytest.mark.parametrize(
    "header", [lambda: json.dumps([[]] * 2_000_000), lambda: "[" * 10**6, lambda: "9" * 10**5, lambda: "[]"]
)
def test_a_hostile_header_takes_little_memory(header, tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "liar", {"monai_geoaug": header()})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="liar is truncated, damaged"):
            load_model(tmp_path / "liar")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_model_with_ids_and_classes_is_not_refused(files_2d, tmp_path):
    data = [{**item, "id": n, "class": n % 2} for n, item in enumerate(files_2d[:4])]
    model = GeodesicSubspace.fit(data, id_key="id", class_key="class", progress=False)
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").fingerprint == model.fingerprint


def test_absurd_counts_are_refused_at_once():
    model = load_model(RELEASED / "mgaug.safetensors")
    calls = {
        TrainingSettings: "steps batch_size latent_size epsilon_size hidden_size max_modes",
        JointSettings: "batch_size network_steps augmenter_steps",
        functools.partial(MGAug.fit, None): "num_modes",
        functools.partial(train_jointly, model, None, None, task="segmentation", optimizer=None): "steps",
    }
    for call, names in calls.items():
        for name in names.split():
            with pytest.raises(ValueError, match=f"{name}.* must be a whole number"):
                call(**{name: 10**9})
