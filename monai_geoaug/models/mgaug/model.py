"""The fitted model, as transforms and the inferer use it."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.cohort import FitOptions, FittedCohort
from monai_geoaug.atlas.fitting import CohortFitter, cohort_of, fit_executor
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.checks import whole
from monai_geoaug.geometry import SobolevMetric
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.io.storage import State
from monai_geoaug.kernels import full_precision
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.mgaug.elbo import likeliest_modes
from monai_geoaug.models.mgaug.learning import learn
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.models.mgaug.network import Network
from monai_geoaug.models.mgaug.sampler import Sampler
from monai_geoaug.models.mgaug.settings import MOST_MODES, TrainingSettings
from monai_geoaug.models.mgaug.shapes import packed, unpacked
from monai_geoaug.placement.tie import Tie, pose_log
from monai_geoaug.registration import RegistrationSettings
from monai_geoaug.registration.volume import RegistrationImage


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model was trained and what it draws from.

    Attributes:
        num_modes: as asked for; None if it was to be chosen.
        training: as asked for.
        posterior: whether draws come from the scan's posterior.
        only: for each template, the one mode to draw from, or None for all.
    """

    num_modes: int | None
    training: TrainingSettings
    posterior: bool = False
    only: Sequence[int | None]


def shape_of(tie: Tie) -> Tensor:
    return packed(tie.momenta, pose_log(tie)[None])


class MGAug(FittedModel):
    """Deforms a scan to a new shape, drawn from a mixture of Gaussians in a learned latent space.

    Make one with ``fit`` or ``load_model``.

    Example::

        model = MGAug.fit(train_files)
        print(model.num_modes, model.modes)
        transform = RandGeodesicDeformd(["image", "label"], model=model, prob=0.5)
    """

    kind: ClassVar[str] = "mgaug"
    t_range: ClassVar[tuple[float, float]] = (1.0, 1.0)
    view_t_range: ClassVar[tuple[float, float]] = t_range
    default_settings: ClassVar[RegistrationSettings] = RegistrationSettings(metric=SobolevMetric(), regularity=10.0)
    """A draw replaces a scan's shape. What a stiff registration misses of it would stay, and blur the modes."""

    def __init__(
        self, fitted: FittedCohort, networks: Sequence[Network], recipe: Recipe, transform: Any = None
    ) -> None:
        super().__init__(fitted, transform)
        self.networks, self.recipe = tuple(networks), recipe

    @classmethod
    def fit(
        cls,
        data: Any,
        *,
        num_modes: int | Literal["auto"] = "auto",
        training: TrainingSettings | None = None,
        fold: Fold = None,
        transform: Any = None,
        image_key: str = "image",
        label_key: str = "label",
        label_affine: LabelAffine = None,
        mask_key: str | None = None,
        id_key: str | None = None,
        class_key: str | None = None,
        channel: int | None = None,
        lesion_labels: Collection[int] | int | None = None,
        max_scans: int | None = None,
        template: Any = None,
        settings: RegistrationSettings | None = None,
        device: str | torch.device | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        distributed: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> MGAug:
        """Learn the modes in which a cohort's anatomy varies. ``GeodesicSubspace.fit`` explains the other arguments.

        Args:
            num_modes: the mixture's components, for each class if there is a ``class_key``. ``"auto"`` chooses by the
                likelihood of held-out scans, and 1 is the unimodal baseline.
            training: the networks' sizes and the optimiser's settings.
            settings: the similarity and the metric, for registration and training alike. To change one field
                and keep the paper's metric, pass ``dataclasses.replace(MGAug.default_settings, ...)``.
            device: where to register and to train.
            cache_dir: a folder for registrations and checkpoints, from which an interrupted fit resumes.

        Returns:
            The model.

        Raises:
            ValueError: as for ``GeodesicSubspace.fit``, or there are more modes than scans.
            FloatingPointError: training diverged.

        Example::

            model = MGAug.fit(train_files, num_modes=3)
        """
        count = None if num_modes == "auto" else whole("num_modes, unless it is 'auto',", num_modes, 1, MOST_MODES)
        if not isinstance(training, TrainingSettings | None):
            raise TypeError(f"training must be a TrainingSettings, not {type(training).__name__}.")
        training, settings = training or TrainingSettings(), settings or cls.default_settings
        options = FitOptions.among(locals())
        cohort = cohort_of(data, options, transform, fold=fold, label_affine=label_affine)
        with fit_executor(progress, cache_dir, distributed, cohort, template, options, count, training) as executor:
            fitter = CohortFitter(cohort, options, executor, device)
            fitted = fitter.run(template)
            networks = [learn(fitter, fitted, group, count, training) for group in range(len(fitted.groups))]
        recipe = Recipe(num_modes=count, training=training, only=[None] * len(networks))
        return cls(fitted, networks, recipe, transform)

    def _refit(self, data: Any, **arguments: Any) -> MGAug:
        model = self.fit(data, num_modes=self.recipe.num_modes or "auto", training=self.recipe.training, **arguments)
        return model.posterior() if self.recipe.posterior else model

    def state(self) -> State:
        config, tensors = self.fitted.state()
        for n, network in enumerate(self.networks):
            tensors.update(network.state_dict(prefix=f"network.{n}."))
        return State({**config, "recipe": asdict(self.recipe)}, tensors)

    @classmethod
    def from_state(cls, state: State) -> MGAug:
        config, tensors = dict(state.config), state.tensors
        recipe = config.pop("recipe")
        fitted, networks = FittedCohort.from_state(config, tensors), []
        for n in range(len(fitted.atlases)):
            prefix = f"network.{n}."
            networks.append(Network.of({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}))
        return cls(fitted, networks, Recipe(**{**recipe, "training": TrainingSettings(**recipe["training"])}))

    @property
    def num_modes(self) -> int | dict[str | None, int]:
        """How many modes there are; with ``class_key``, for the name of each class."""
        counts = {name: network.sizes.modes for name, network in zip(self.fitted.groups, self.networks, strict=True)}
        return counts.get(None, counts)

    @property
    def modes(self) -> np.ndarray:
        """The mode of each scan of the fit, in its order. Modes count from 0 in each class, the commonest first."""
        fit = self.fitted
        modes, groups = np.zeros(len(self), int), fit.scans.groups.numpy()
        for group in np.unique(groups):
            shapes = packed(fit.momenta(blind=True)[groups == group], fit.pose_logs(blind=True)[groups == group])
            with full_precision():
                modes[groups == group] = likeliest_modes(self.networks[group], shapes).numpy()
        return modes

    def mode_of(self, image: Any, **arguments: Any) -> int:
        """The mode of any scan. The arguments are those of ``tie``."""
        tie = self.tie(image, **arguments)
        with full_precision():
            return int(likeliest_modes(self.networks[tie.group], shape_of(self.blind(tie))))

    def blind(self, tie: Tie) -> Tie:
        """A tie with the pose and momenta that the networks are trained on: before any label guided them."""
        if tie.index < 0 or not tie.labelled:
            return tie
        pose, momenta = self.fitted.poses(blind=True)[tie.index], self.fitted.momenta(blind=True)[tie.index, None]
        return replace(tie, pose=pose.numpy(), momenta=momenta)

    def with_networks(self, networks: Sequence[Network], **recipe: Any) -> MGAug:
        """This model's templates and scans, with other networks or changes to its recipe."""
        return type(self)(self.fitted, networks, replace(self.recipe, **recipe), self._transform)

    def posterior(self) -> MGAug:
        """The model that draws from each scan's own posterior: shapes near the scan's, rather than the cohort's."""
        return self.with_networks(self.networks, posterior=True, only=[None] * len(self.networks))

    def only_mode(self, mode: int | Mapping[Any, int]) -> MGAug:
        """The model that draws from one mode of the prior. With ``class_key``, a dictionary picks one for any class."""
        if isinstance(mode, Mapping):
            chosen = {self._group(name): value for name, value in mode.items()}
        else:
            chosen = dict.fromkeys(range(len(self.networks)), mode)
        only: list[int | None] = [None] * len(self.networks)
        for group, value in chosen.items():
            only[group] = whole("mode", value, 0, MOST_MODES)
            if value >= self.networks[group].sizes.modes:
                raise ValueError(f"There is no mode {value}: modes count from 0, and num_modes is {self.num_modes}.")
        return self.with_networks(self.networks, posterior=False, only=only)

    def draw_shapes(self, ties: Sequence[Tie], rng: np.random.RandomState) -> Tensor:
        """A target for each of some scans of one template. They have a gradient if the networks have."""
        group, near = ties[0].group, torch.cat([shape_of(tie) for tie in ties]) if self.recipe.posterior else None
        with full_precision():
            return self.networks[group].draw(rng, len(ties), mode=self.recipe.only[group], near=near)

    def _split(self, tie: Tie, shape: np.ndarray) -> tuple[Tensor, np.ndarray]:
        momentum, log = unpacked(self.fitted.atlases[tie.group].space, shape)
        return torch.from_numpy(momentum), log.astype(np.float64)

    def path_to(self, tie: Tie, shape: Tensor, t: float) -> GeodesicPath:
        return self._path_to(tie, *self._split(tie, shape.numpy()), t)

    @functools.cached_property
    def _samplers(self) -> list[Sampler]:
        return [Sampler(network) for network in self.networks]

    def _target(self, tie: Tie, rng: np.random.RandomState, num_targets: int, blind: bool) -> tuple[Tensor, np.ndarray]:
        if self.recipe.posterior:
            return self._split(tie, self.draw_shapes([tie], rng)[0].numpy())
        return self._split(tie, self._samplers[tie.group].draw(rng, self.recipe.only[tie.group]))

    def _first_guess(self, group: int, scans: Sequence[RegistrationImage], poses: Tensor) -> Tensor:
        network, atlas = self.networks[group], self.fitted.atlases[group].to(scans[0].image.values.device)
        likelihood = Likelihood(atlas)
        unknown = torch.zeros(len(scans), *atlas.space.momentum_shape, dtype=torch.float32)
        coordinates = network.estimate(likelihood.forces(likelihood.observe(scans, poses, unknown)).cpu())
        return unpacked(atlas.space, network.decode(network.posterior(coordinates)[0].mean))[0]
