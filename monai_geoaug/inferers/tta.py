"""Test-time augmentation along geodesics (Shen et al., section 4.1 and figure 3)."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug import metatensor
from monai_geoaug.augment.affine_ranges import AffineRanges, Range
from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.in_plane import InPlane
from monai_geoaug.augment.sample import Item, Sample
from monai_geoaug.checks import whole
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.inferers import scores, views
from monai_geoaug.inferers.arguments import Arguments, Call
from monai_geoaug.inferers.fusion import Fusion, Rule
from monai_geoaug.inferers.scores import Activation
from monai_geoaug.kernels import as_device
from monai_geoaug.kernels.transfer import on_device
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.placement.locate import Location, OnFailure
from monai_geoaug.placement.tie import Tie

type Run = Callable[[Tensor, Call], Any]
type Ties = Tie | Tensor | Sequence[Tie | Tensor] | None

_FALLBACK_WEIGHT = 1e-6  # The plain prediction's, where it is not a view: it counts only where nothing else does.
_QUIET_SECONDS = 5
_MOST_SAMPLES, _MOST_PER_BATCH = 10_000, 1_000


@dataclass(frozen=True)
class Prediction:
    """What ``GeodesicTTAInferer.predict`` returns. The first three carry the input's metadata.

    Attributes:
        probabilities: (batch, classes, *spatial), float32. For ``fusion="vote"``, each class's share of the votes.
        labels: (batch, 1, *spatial) classes for a softmax, or a (batch, classes, *spatial) mask for a sigmoid.
        uncertainty: (batch, 1, *spatial): the probabilities' entropy, from 0 to 1. For a sigmoid it is that of the
            least certain mask, and with no activation it is the scores' standard deviation over the views.
        volumes: (batch, views, classes): each structure's volume in mm^3 (mm^2 in 2D) by each view, warped back.
            For a classifier, each view's vote.
        failed: (batch,) booleans, on the host: whether the scan did not register, and so got random views.

    Example::

        prediction = inferer.predict(images, network)
        labels, doubt = prediction.labels, prediction.uncertainty
    """

    probabilities: Tensor
    labels: Tensor
    uncertainty: Tensor
    volumes: Tensor
    failed: Tensor

    @property
    def volume_spread(self) -> Tensor:
        """(batch, classes): the standard deviation of each structure's volume over the views."""
        return self.volumes.std(1, correction=0)


class _Fused(NamedTuple):
    kind: type
    totals: dict[Hashable, Tensor]
    fusions: dict[Hashable, list[Fusion]]
    locations: list[Location]


class GeodesicTTAInferer(Inferer):
    """Predict on deformed views of each scan, warp the predictions back with the true inverse, and fuse them.

    It takes the place of another inferer, and returns scores on the network's own scale: the log of the mean softmax,
    or the logit of the mean sigmoid. A view counts only for the voxels that stayed inside it. Deformed views
    favour targets with larger anatomy, are shifted by up to two voxels, and are slightly sharpened.

    Args:
        model: a model, the path of a saved one, a pretrained name, or None for ``RandomGeodesics()``.
        activation: what turns the network's scores into probabilities: ``"softmax"``, ``"sigmoid"`` or None.
        num_samples: how many views are fused, up to 10,000.
        fusion: ``"mean"`` of the probabilities, or each view's ``"vote"``.
        inferer: what runs the network on a view, such as a ``SlidingWindowInferer``.
        seed: the same seed and scan give the same views.
        include_original: whether the unwarped scan is the first of the views.
        t_range: t is uniform in it. None is (0.5, 1.2) for a subspace or a pretrained model, and any other's own.
        num_targets: how many scans' shapes are mixed into a view's target. None is 2.
        in_plane: as for ``RandGeodesicDeformd``.
        on_failure: likewise. ``predict`` flags a scan that got random views.
        rotate_range: likewise.
        scale_range: likewise.
        translate_range: likewise.
        padding_mode: what a view shows beyond the scan.
        views_per_batch: how many views of each scan go through the network at once, up to 1,000.
        device: where to register and warp the inputs. Scores are fused on the device on which they come back.
        progress: show a bar once a call has taken five seconds.

    Raises:
        ValueError: an argument is out of range, or in a call the network's scores have a wrong shape or are NaN.
        PlacementError: from a call, if the input has lost its geometry and has no ``tie``.

    Example::

        inferer = GeodesicTTAInferer(model, activation="softmax", inferer=SlidingWindowInferer(roi))
        logits = inferer(images, network)
    """

    def __init__(
        self,
        model: ModelLike = None,
        *,
        activation: Activation,
        num_samples: int = 20,
        fusion: Rule = "mean",
        inferer: Callable[..., Any] | None = None,
        seed: int = 0,
        include_original: bool = True,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        in_plane: InPlane = "auto",
        on_failure: OnFailure = "random",
        rotate_range: Range = None,
        scale_range: Range = None,
        translate_range: Range = None,
        padding_mode: str | float = "border",
        views_per_batch: int = 1,
        device: str | torch.device | None = None,
        progress: bool = True,
    ) -> None:
        if activation not in ("softmax", "sigmoid", None):
            raise ValueError(f"activation must be 'softmax', 'sigmoid' or None, not {activation!r}.")
        if fusion not in ("mean", "vote"):
            raise ValueError(f"fusion must be 'mean' or 'vote', not {fusion!r}.")
        whole("num_samples", num_samples, 1, _MOST_SAMPLES)
        whole("views_per_batch", views_per_batch, 1, _MOST_PER_BATCH)
        self.model, self.activation, self.fusion = as_model(model), activation, fusion
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.num_samples, self.include_original, self.views_per_batch = num_samples, include_original, views_per_batch
        self.seed, self.num_targets = seed, num_targets or self.model.view_num_targets
        self.t_range = self.model.view_t_range if t_range is None else t_range
        self._is_bounded = t_range is None
        self.device, self.progress = as_device(device), progress
        affine = AffineRanges(rotate_range, scale_range, translate_range)
        self.augmenter = Augmenter(
            model=self.model,
            t_range=t_range,
            num_targets=num_targets,
            affine=affine,
            in_plane=in_plane,
            on_failure=on_failure,
        )
        self._padding = images.as_padding(padding_mode)

    def __call__(self, inputs: Tensor, network: Callable[..., Any], *args: Any, tie: Ties = None, **kwargs: Any) -> Any:
        """The fused scores of a (batch, channels, *spatial) input, in the form that the network gives them.

        ``tie`` is what ``GeodesicAlignd`` left in the batch; an input without metadata needs it. Other arguments go
        to the inner inferer. Tensors among them that have the input's spatial shape, such as ``condition=``, are warped
        with each view, and others with an entry for each scan are repeated for ``views_per_batch``.
        """

        def run(batch: Tensor, call: Call) -> Any:
            return self.inferer(batch, network, *call[0], **call[1])

        fused = self._fuse(inputs, run, (args, kwargs), tie, details=False)
        results = {name: scores.as_scores(total, self.activation) for name, total in fused.totals.items()}
        return scores.like_output(fused.kind, {name: _described(values, inputs) for name, values in results.items()})

    def predict(
        self, inputs: Tensor, network: Callable[..., Any], *args: Any, tie: Ties = None, **kwargs: Any
    ) -> Prediction:
        """As a call, but with labels, uncertainty and volumes. Of several outputs, the first is used.

        Args:
            inputs: (batch, channels, *spatial).
            network: what turns such a batch into scores.
            args: for the inner inferer, like ``kwargs``.
            tie: what ``GeodesicAlignd`` left in the batch. An input without metadata needs it.

        Returns:
            A ``Prediction``.

        Raises:
            ValueError: as for a call.

        Example::

            labels = inferer.predict(images, network).labels
        """

        def first_head(batch: Tensor, call: Call) -> Tensor:
            return next(iter(scores.heads(self.inferer(batch, network, *call[0], **call[1])).values()))

        _, totals, fusions, locations = self._fuse(inputs, first_head, (args, kwargs), tie, details=True)
        labels, uncertainty = (
            torch.stack([part(fusion) for fusion in fusions[None]]) for part in (Fusion.labels, Fusion.uncertainty)
        )
        sizes = [
            abs(np.linalg.det(grid.voxel_to_world)) if totals[None].ndim > 2 else 1.0 for _, grid, _, _ in locations
        ]
        volumes = torch.stack(
            [torch.stack(fusion.counts) * float(size) for fusion, size in zip(fusions[None], sizes, strict=True)]
        )
        probabilities, labels, uncertainty = (_described(each, inputs) for each in (totals[None], labels, uncertainty))
        return Prediction(
            probabilities,
            labels,
            uncertainty,
            volumes,
            torch.tensor([own.tie.failed for own in locations], device="cpu"),
        )

    def _views(self, sample: Sample, rng: np.random.RandomState, count: int) -> list[Deformation]:
        tie = sample.location.tie
        paths = (views.largest(self.model, tie, rng, self.t_range, self.num_targets) for _ in range(count))
        if self._is_bounded:
            paths = (self.model.bounded(path, self.t_range[1], blind=True) for path in paths)
        draws = [views.shifted(self.augmenter.draw(sample, rng, path=path), rng) for path in paths]
        return [outcome.deformation for outcome in self.augmenter.integrate(draws, rng)]

    def _scores(self, run: Run, batch: Tensor, call: Call) -> tuple[type, dict[Hashable, Tensor]]:
        output = run(batch, call)
        heads = scores.heads(output)
        for n, values in enumerate(heads.values()):
            scores.check(values, batch.shape, self.activation, may_be_coarser=n > 0)
        return type(output), heads

    @torch.no_grad()
    def _fuse(self, inputs: Tensor, run: Run, call: Call, tie: Ties, *, details: bool) -> _Fused:
        # Scans are placed where they are, since one in memory is recognised by its voxels on the host.
        scans = metatensor.split(inputs, "the input")
        samples = [
            self.augmenter.locate(
                {0: Item(scan)}, tie=own, register=True, blind=True, device=self.device or scan.device
            )
            for scan, own in zip(scans, _one_each(tie, len(scans)), strict=True)
        ]
        grids = [sample.location.grid for sample in samples]
        values, deforms = on_device(images.voxels(inputs), self.device), any(self.t_range)
        source = Item(views.sharpened(values) if deforms else values, "bilinear", self._padding)
        arguments = Arguments(call, values, self._padding, deforms)
        kind, heads = self._scores(run, values.clone(), arguments.unwarped())
        totals = {
            name: torch.zeros_like(values, dtype=torch.float32, memory_format=torch.contiguous_format)
            for name, values in heads.items()
        }
        fusions = {
            name: [Fusion(torch.atleast_1d(row), self.activation, self.fusion, details=details) for row in total]
            for name, total in totals.items()
        }
        for name, row in fusions.items():
            for n, fusion in enumerate(row):
                fusion.add(torch.atleast_1d(heads[name][n]), weight=1.0 if self.include_original else _FALLBACK_WEIGHT)
        del heads
        rngs, wanted = [np.random.RandomState(self.seed) for _ in scans], self.num_samples - self.include_original
        with tqdm(
            desc="Views", total=wanted, unit="view", leave=False, delay=_QUIET_SECONDS, disable=not self.progress
        ) as bar:
            for done in range(0, wanted, self.views_per_batch):
                count = min(self.views_per_batch, wanted - done)
                drawn = [self._views(each, rng, count) for each, rng in zip(samples, rngs, strict=True)]
                self._add_views(run, source, arguments, grids, drawn, fusions)
                bar.update(count)
        for row in fusions.values():
            for fusion in row:
                fusion.finish()
        return _Fused(kind, totals, fusions, [sample.location for sample in samples])

    def _add_views(
        self,
        run: Run,
        source: Item,
        arguments: Arguments,
        grids: Sequence[Grid],
        drawn: Sequence[Sequence[Deformation]],
        fusions: dict[Hashable, list[Fusion]],
    ) -> None:
        """Run one batch of views, given each scan's grid and deformations. Its scores are gone on return."""
        warp = functools.partial(views.warped, self.augmenter, grids, drawn)
        _, heads = self._scores(run, warp(source), arguments.for_views(len(drawn[0]), warp))
        for name, batch in heads.items():
            for at, values in enumerate(batch):
                view, n = divmod(at, len(grids))
                back = views.way_back(values, grids[n], drawn[n][view]) if values.ndim > 1 else None
                fusions[name][n].add(torch.atleast_1d(values), back)


def _one_each(tie: Ties, count: int) -> list[Any]:
    if tie is None:
        return [None] * count
    ties = [tie] if isinstance(tie, Tie) or (isinstance(tie, images.Image) and tie.ndim == 1) else list(tie)
    if len(ties) != count:
        raise ValueError(f"tie= holds {len(ties)} tie(s) for a batch of {count} scan(s). Pass the batch's own.")
    return ties


def _described(values: Tensor, inputs: Tensor) -> Tensor:
    return images.with_metadata(values, inputs) if isinstance(inputs, MetaTensor) else values
