"""A population's template and truncated shape statistics: a model that holds nothing of any one scan."""

import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.io.storage import State
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.placement.tie import Tie
lazy from monai_geoaug.models import loading

_LEAST_SCANS = 10


class ShapeStatistics(FittedModel):
    """A Gaussian over shapes, whose samples stand in for a subspace's real targets. Pretrained models are of this kind.

    Make one with ``of`` or ``load_model``. It recognises no scan, so a transform registers each that it meets.

    Attributes:
        cohort_size: how many scans it was learned from.
        card: what its maker says about its data, credit and licence.

    Example::

        ShapeStatistics.of(model, card={"licence": "CC BY 4.0"}).save("shared.safetensors")
    """

    kind: ClassVar[str] = "statistics"
    num_targets: ClassVar[int] = 2
    """A single Gaussian target has longer tails than a real one, and its draws would often be shortened."""

    def __init__(
        self, fitted: FittedCohort, momenta: Tensor, logs: Tensor, cohort_size: int, card: Mapping[str, str]
    ) -> None:
        """The first row of ``momenta`` and of ``logs`` is the mean, and each other one standard deviation of a mode."""
        super().__init__(fitted)
        self.cohort_size, self.card, self._stored = cohort_size, frozendict(card), {"momenta": momenta, "logs": logs}
        self._momenta, self._logs = momenta.float().flatten(1).numpy(), logs.flatten(1).numpy()

    @classmethod
    def of(
        cls,
        model: FittedModel | str | os.PathLike[str],
        components: int | None = None,
        card: Mapping[str, str] | None = None,
        *,
        guided: bool = False,
        spread: float = 1.0,
        public_template: bool = False,
    ) -> ShapeStatistics:
        """Summarise a fitted model, so that it can be shared.

        Args:
            model: a model of one class with at least ten usable scans, or the path of one.
            components: how many principal modes of deformation to keep. It is at most half the number of scans,
                which is the default, so that no one's shape lies in their span.
            card: text to keep with the model.
            guided: use the momenta that labels guided. They vary more truly, but then the model must never be used
                at test time on its own cohort.
            spread: what to multiply the modes of deformation by. A smooth registration finds too little variation.
            public_template: that the image which the fit was given as ``template`` shows no patient, and may be shared.

        Returns:
            A model that holds the template and the modes, and nothing of any one scan.

        Raises:
            ValueError: there are too few scans or several classes, or the template may show one patient.

        Example::

            shared = ShapeStatistics.of(model, components=10)
        """
        fitted = loading.as_model(model)
        if not isinstance(fitted, FittedModel) or isinstance(fitted, ShapeStatistics):
            raise ValueError(f"{fitted!r} holds no scans to summarise. Pass a GeodesicSubspace or an MGAug model.")
        fit = fitted.fitted
        if fit.may_show_one_image() and not public_template:
            raise ValueError(
                "The model's template may be an image that its fit was given, which the statistics would share. Fit "
                "again without template=, or pass public_template=True if that image is a public atlas."
            )
        rows = fit.targets[0]
        distinct = len({fit.identities[row][-1] for row in rows if fit.identities[row]})
        if len(fit.groups) > 1 or distinct < _LEAST_SCANS:
            raise ValueError(
                f"Shape statistics need one class of at least {_LEAST_SCANS} scans, "
                f"not {len(fit.groups)} with {distinct}."
            )
        components = distinct // 2 if components is None else components
        if not 1 <= components <= distinct // 2:
            raise ValueError(
                f"components must be from 1 to {distinct // 2}, half the number of scans, not {components}."
            )
        momenta = _modes(fit.momenta(blind=not guided)[rows].double(), components)
        momenta[1:] *= spread
        logs = _modes(torch.from_numpy(fit.pose_logs(blind=not guided)[rows]), min(fitted.dims**2, len(rows) // 2))
        return cls(fit.without_scans(), momenta.half(), logs, len(rows), card or {})

    @property
    def components(self) -> int:
        return len(self._momenta) - 1

    def _target(self, tie: Tie, rng: np.random.RandomState, num_targets: int, blind: bool) -> tuple[Tensor, np.ndarray]:
        # A mix of independent Gaussian targets is one Gaussian, narrower by the length of the weights.
        # Exponentials over their sum are uniform on the simplex.
        weights, modes = rng.standard_exponential(num_targets).tolist(), len(self._momenta) - 1
        scores = rng.standard_normal(modes + len(self._logs) - 1) * (math.hypot(*weights) / sum(weights))
        momentum = self._momenta[0] + scores[:modes].astype(self._momenta.dtype).dot(self._momenta[1:])
        log = self._logs[0] + scores[modes:].dot(self._logs[1:])
        return torch.from_numpy(momentum.reshape(self._stored["momenta"].shape[1:])), log.reshape(self.dims, -1)

    def _refit(self, data: Any, **arguments: Any) -> ShapeStatistics:
        raise ValueError("Shape statistics hold no scans to take a subset of.")

    def __repr__(self) -> str:
        return f"ShapeStatistics({self.components} modes of {self.cohort_size} scans, fingerprint={self.fingerprint})"

    def state(self) -> State:
        config, tensors = self.fitted.state()
        own = {f"modes.{name}": rows for name, rows in self._stored.items()}
        return State({"fit": config, "cohort_size": self.cohort_size, "card": dict(self.card)}, {**tensors, **own})

    @classmethod
    def from_state(cls, state: State) -> ShapeStatistics:
        config, tensors = state
        fitted = FittedCohort.from_state(config["fit"], tensors)
        return cls(fitted, tensors["modes.momenta"], tensors["modes.logs"], config["cohort_size"], config["card"])


def _modes(rows: Tensor, count: int) -> Tensor:
    """The mean of the rows, then their leading principal components, lengthened to have all the rows' variance."""
    mean = rows.mean(0, keepdim=True)
    _, lengths, directions = torch.linalg.svd((rows - mean).flatten(1), full_matrices=False)
    modes = (lengths[:, None] * directions)[:count] / (len(rows) - 1) ** 0.5
    modes *= lengths.norm() / lengths[:count].norm().clamp(min=1e-12)
    return torch.cat([mean, modes.view(-1, *rows.shape[1:])])
