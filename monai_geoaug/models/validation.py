"""What a model file must hold. A checksum shows only that it is as it was written, by whichever program."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.geometry import Grid, ShapeSpace
from monai_geoaug.geometry.metric import metric_from
from monai_geoaug.io.storage import State
from monai_geoaug.models.base import Model
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.mgaug import MGAug
from monai_geoaug.models.mgaug.network import Network, Sizes
from monai_geoaug.models.mgaug.settings import MOST_MODES, MOST_WIDTH
from monai_geoaug.placement import signature

_HUGE = 1e12
_MOST_SIDE = 2048  # Of a template or a lattice, along which matrices are dense.
_MOST_CELLS, _MOST_DRAWN_CELLS = 2**21, 2**24
_MOST_MOMENTUM = 1000.0  # Those of real scans are under 1, like the logarithms of their poses.
_MOST_THINNESS = 256.0  # How many times a scan may fit into one cell of the lattice.

type Rule = Callable[[Any], bool]


def _of(*kinds: type) -> Rule:
    return lambda value: type(value) in kinds


def _number(least: float, most: float) -> Rule:
    return lambda value: type(value) in (int, float) and least <= value <= most


def _whole(least: int, most: float) -> Rule:
    return lambda value: type(value) is int and least <= value <= most


def _optional(rule: Rule) -> Rule:
    return lambda value: value is None or rule(value)


def _list(rule: Rule, least: int = 0, most: float = math.inf) -> Rule:
    return lambda value: type(value) is list and least <= len(value) <= most and all(map(rule, value))


def _each(rule: Rule) -> Rule:
    return lambda value: type(value) is dict and all(map(rule, value.values()))


_TEXT, _FLAG, _POSITIVE = _of(str), _of(bool), _number(1 / _HUGE, _HUGE)
_METRIC = _each(lambda value: _TEXT(value) or _POSITIVE(value) or _list(_POSITIVE, 1, 64)(value))
_RANDOM = frozendict(magnitude=_number(0, _MOST_MOMENTUM), metric=_METRIC)
_STATISTICS = frozendict(cohort_size=_whole(1, _HUGE), card=_of(dict))
_RECIPE = frozendict(num_modes=_optional(_whole(1, MOST_MODES)), posterior=_FLAG)
_TEMPLATE = frozendict(lattice=_list(_whole(2, _MOST_SIDE), 2, 3), size=_POSITIVE)
_FIT = frozendict(
    templates=_list(_of(dict), 1),
    channels=_optional(_whole(1, _HUGE)),
    in_mm=_FLAG,
    preprocessed=_FLAG,
    options=frozendict(
        dict.fromkeys(("image_key", "label_key", "id_key", "class_key"), _of(str, int, type(None))),
        channel=_optional(_whole(0, _HUGE)),
        lesion_labels=_list(_of(int)),
        settings=frozendict(
            metric=_METRIC,
            regularity=_POSITIVE,
            label_weight=_number(0, _HUGE),
            window=_POSITIVE,
            evaluations=_list(_whole(0, 10_000), 1, 16),
        ),
    ),
)


class Spec(NamedTuple):
    """A tensor's dtype, its shape, and the bounds of its values. A range stands for any of its lengths."""

    dtype: torch.dtype
    shape: tuple[int | range, ...]
    least: float = -_HUGE
    most: float = _HUGE


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _check_config(config: Any, rules: Mapping[str, Any]) -> None:
    for name, rule in rules.items():
        if isinstance(rule, Mapping):
            _check_config(config[name], rule)
        elif not rule(config[name]):
            raise ValueError(f"it claims a {name} of {reprlib.repr(config[name])}")


def _check_tensors(tensors: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> None:
    for name, (dtype, shape, least, most) in specs.items():
        tensor, lengths = tensors[name], [range(n, n + 1) if isinstance(n, int) else n for n in shape]
        fits = tensor.ndim == len(shape) and all(n in own for n, own in zip(tensor.shape, lengths, strict=True))
        _require(fits, f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
        _require(tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}")
        if tensor.numel():
            low, high = map(float, tensor.aminmax())
            _require(least <= low and high <= most, f"{name} spans {low:g} to {high:g}, beyond {least:g} to {most:g}")


def _check_affines(tensors: Mapping[str, Tensor], name: str) -> None:
    matrices = tensors[name].numpy()
    spacings = np.linalg.svd(matrices[..., :-1, :-1], compute_uv=False)
    regular = (spacings[..., -1] > np.maximum(spacings[..., 0] * 1e-9, 1 / _HUGE)).all()
    is_affine = np.allclose(matrices[..., -1, :], np.eye(matrices.shape[-1])[-1])
    _require(regular and is_affine, f"{name} is singular or no affine")


def _space(config: Any, tensors: Mapping[str, Tensor], n: int) -> ShapeSpace:
    """The space of one template, once that has been checked."""
    _check_config(template := config["templates"][n], _TEMPLATE)
    name, lattice, dims = f"template.{n}", template["lattice"], len(template["lattice"])
    _require(math.prod(lattice) <= _MOST_CELLS, f"it claims a lattice of {lattice}")
    _require(lattice == config["templates"][0]["lattice"], "its templates' lattices differ")
    specs = {
        name: Spec(torch.float32, (2, *[range(2, _MOST_SIDE + 1)] * dims), -10, 10),
        f"{name}.voxel_to_world": Spec(torch.float64, (dims + 1, dims + 1)),
    }
    _check_tensors(tensors, specs)
    _check_affines(tensors, f"{name}.voxel_to_world")
    grid, size = Grid(tuple(tensors[name].shape[1:]), tensors[f"{name}.voxel_to_world"].numpy()), template["size"]
    _require(np.abs(np.log10(grid.extent / size)).max() < 3, f"it claims a size of {size:g} for sides of {grid.extent}")
    return ShapeSpace(grid.resized(lattice), metric_from(config["options"]["settings"]["metric"]), size)


def _check_scans(tensors: Mapping[str, Tensor], space: ShapeSpace, count: int, groups: int) -> None:
    dims, momentum, bounds = space.lattice.dims, space.momentum_shape, (-_MOST_MOMENTUM, _MOST_MOMENTUM)
    rows = {
        "groups": Spec(torch.int64, (), 0, groups - 1),
        "scores": Spec(torch.float32, (), -10, 10),
        **dict.fromkeys(("targets", "has_labels", "in_memory"), Spec(torch.bool, ())),
        "view_shapes": Spec(torch.int64, (dims,), 1, 2**31),
        **dict.fromkeys(("view_affines", "poses"), Spec(torch.float64, (dims + 1, dims + 1))),
        **dict.fromkeys(("momenta", "blind_momenta"), Spec(torch.float32, momentum, *bounds)),
    }
    later = {"confidences": rows["scores"], "confirmed": rows["targets"], "blind_poses": rows["poses"]}
    rows |= {name: spec for name, spec in later.items() if f"scans.{name}" in tensors}
    if "scans.signatures" in tensors:
        rows["signatures"] = Spec(torch.float16, tuple(signature.blank(dims).shape), -1, 1)
    if "scans.pair_momenta" in tensors:
        logs = tensors["scans.pair_partners"]
        rows["pair_partners"] = Spec(torch.float32, (range(1, 1000), dims, dims), *bounds)
        rows["pair_momenta"] = Spec(torch.float32, (*logs.shape[1:2], *momentum), *bounds)
        _require(logs.numel() or not count, "scans.pair_partners is empty")
        absent = logs.isnan().flatten(2).all(2)
        _require(not absent.all(1).any(), "scans.pair_partners leaves a scan without a partner")
        tensors = {**tensors, "scans.pair_partners": logs.masked_fill(absent.view(*absent.shape, 1, 1), 0)}
    else:
        rows["maps"] = Spec(torch.float32, (2, dims, *space.lattice.shape), -10 * _MOST_SIDE, 10 * _MOST_SIDE)
    _check_tensors(tensors, {f"scans.{name}": spec._replace(shape=(count, *spec.shape)) for name, spec in rows.items()})
    for name, tensor in tensors.items():
        _require(not name.startswith("scans.") or tensor.shape[:1] == (count,), f"{name} has not one row a scan")
    for name in tensors.keys() & {"scans.view_affines", "scans.poses", "scans.blind_poses"}:
        _check_affines(tensors, name)


def _check_fit(config: Any, tensors: Mapping[str, Tensor], least_targets: int) -> ShapeSpace:
    """Check what all fitted models hold, and return the first template's space."""
    _check_config(config, _FIT | {"identities": _list(_list(_TEXT))})
    _require(_FLAG(config.get("given_template", False)), "its given_template is no flag")
    groups, count = len(config["templates"]), len(config["identities"])
    counted = {
        "groups": _list(_optional(_TEXT), groups, groups),
        "typical_scores": _list(_number(-10, 10), groups, groups),
        "label_identities": _list(_optional(_TEXT), count, count),
    }
    optional = {
        "typical_confidences": counted["typical_scores"],
        "reaches": _list(_list(_POSITIVE, 2, 2), groups, groups),
    }
    _check_config(config, counted | {name: rule for name, rule in optional.items() if name in config})
    _require(isinstance(config["options"].get("mask_key", ""), str | int), "its mask_key is no key")
    space, *_ = [_space(config, tensors, n) for n in range(groups)]
    _check_scans(tensors, space, count, groups)
    targets = tensors["scans.groups"][tensors["scans.targets"]].bincount(minlength=groups)
    _require(targets.min() >= least_targets, "scans.targets leaves a template with fewer than two")
    return space


def _check_network(tensors: Mapping[str, Tensor], prefix: str, space: ShapeSpace) -> int:
    """Check one template's network against an empty one of the sizes that it claims, and return its modes."""
    sizes, momentum = Sizes.of(tensors, prefix), math.prod(space.momentum_shape)
    widths = sizes.epsilon, sizes.hidden, sizes.modes
    _require(min(*widths, sizes.latent) >= 1 and max(widths) <= MOST_WIDTH, f"{prefix}* claims {sizes}")
    _require(sizes.latent <= sizes.shape, f"{prefix}* claims {sizes}")
    with torch.device("meta"):
        expected = Network(sizes._replace(momentum=momentum, shape=momentum + space.lattice.dims**2))
    specs = {name: Spec(like.dtype, tuple(like.shape)) for name, like in expected.state_dict(prefix=prefix).items()}
    _check_tensors(tensors, specs)
    shares = tensors[f"{prefix}shares"]
    _require(shares.min() >= 0 and abs(shares.sum() - 1) < 1e-3, f"{prefix}shares do not add up to one")
    return sizes.modes


def check_state(kind: str, state: State) -> None:
    """Raise unless a model of this kind can be built from a file's content, with no more memory than that takes."""
    config, tensors = state
    if kind == "random":
        _check_config(config, _RANDOM)
    elif kind == "statistics":
        _check_config(config, _STATISTICS)
        space, rows = _check_fit(config["fit"], tensors, 0), range(1, 2**31)
        specs = {
            "modes.momenta": Spec(torch.float16, (rows, *space.momentum_shape), -_MOST_MOMENTUM, _MOST_MOMENTUM),
            "modes.logs": Spec(torch.float64, (rows, *[space.lattice.dims] * 2), -_MOST_MOMENTUM, _MOST_MOMENTUM),
        }
        _check_tensors(tensors, specs)
    else:
        space = _check_fit(config, tensors, 2)
    if kind == "mgaug":
        _require("scans.pair_momenta" not in tensors, "it has scans.pair_momenta, as only a subspace may")
        _check_config(config["recipe"], _RECIPE)
        for n, (only, _) in enumerate(zip(config["recipe"]["only"], config["templates"], strict=True)):
            modes = _check_network(tensors, f"network.{n}.", space)
            _check_config({"mode": only}, {"mode": _optional(_whole(0, modes - 1))})


def _check_lattices(fit: FittedCohort) -> None:
    """A draw's lattice covers the scan in cells of the template's size, so the two must be in proportion."""
    groups, poses, views = fit.scans.groups.numpy(), fit.scans.poses.numpy(), fit.scans.view_affines.numpy()
    lattices = np.stack([atlas.space.lattice.voxel_to_world for atlas in fit.atlases])[groups]
    cell = np.linalg.norm((poses @ lattices)[:, :-1, :-1], axis=1).mean(1, keepdims=True)
    cells = np.linalg.norm(views[:, :-1, :-1], axis=1) * fit.scans.view_shapes.numpy() / cell
    odd = (np.maximum(cells, 1).prod(1) > _MOST_DRAWN_CELLS) | (np.minimum(cells, 1).prod(1) < 1 / _MOST_THINNESS)
    for row in np.flatnonzero(odd).tolist():
        _require(
            fit.has_failed(row), f"the grid of scan {row} is out of all proportion to its template: {cells[row]} cells"
        )


def check_draws(model: Model) -> None:
    """Raise if a model that is sound in every part would still make absurd draws."""
    if isinstance(model, FittedModel):
        _check_lattices(model.fitted)
    for n, network in enumerate(model.networks if isinstance(model, MGAug) else ()):
        shapes = network.draw(np.random.RandomState(0), 4)
        _require(shapes.abs().max() <= _MOST_MOMENTUM, f"network.{n} draws shapes that are huge or not finite")
