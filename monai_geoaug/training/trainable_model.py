"""The augmenter's side of joint learning."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.augment.integration import Draw
from monai_geoaug.augment.sample import Item, Sample
from monai_geoaug.execution.tables import rows_of
from monai_geoaug.geometry import images
from monai_geoaug.models.mgaug.elbo import Loss
from monai_geoaug.models.mgaug.likelihood import Likelihood, Observations
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.mgaug.shapes import displacement_scales
from monai_geoaug.models.mgaug.training import adam
from monai_geoaug.placement.locate import Location
from monai_geoaug.placement.tie import Tie
from monai_geoaug.training.samples import TrainingSample
from monai_geoaug.training.settings import JointSettings
from monai_geoaug.training.warping import applied_voxels, shown_voxels

_SPREAD_DRAWS = 256


class TrainableModel:
    """A trainable copy of a model. It learns on the host, whatever device its images are on."""

    def __init__(
        self,
        model: MGAug,
        scans: Mapping[int, Observations],
        likelihoods: Sequence[Likelihood],
        settings: JointSettings,
    ) -> None:
        self.model = model.with_networks([network.copy(trainable=True) for network in model.networks])
        self.scans, self.settings, self.augmenter = scans, settings, settings.augmenter(self.model)
        self.t_range = model.t_range if settings.t_range is None else settings.t_range
        self.parameters = [parameter for network in self.model.networks for parameter in network.parameters()]
        self.optimiser = adam(self.parameters, settings.learning_rate)
        noise = model.recipe.training.noise
        self.losses = {
            group: Loss(self.model.networks[group], likelihoods[group], noise, likelihoods[group].steps(own))
            for group, own in scans.items()
        }
        self.first_spreads = {group: spread(model, group) for group in scans}

    def _draws(
        self, samples: Sequence[TrainingSample], chosen: Iterable[int], rng: np.random.RandomState
    ) -> Iterator[tuple[list[int], list[Draw], Tensor]]:
        """Template by template: which of the chosen samples it has, a draw for each, and the targets of those."""
        ties = {n: tie for n in chosen if (tie := samples[n].tie) is not None}
        for group in sorted({tie.group for tie in ties.values()}):
            members = [n for n, tie in ties.items() if tie.group == group]
            targets, draws = self.model.draw_shapes([ties[n] for n in members], rng), []
            for n, target in zip(members, targets.detach(), strict=True):
                path = self.model.path_to(ties[n], target, rng.uniform(self.t_range[0], self.t_range[1]))
                draws.append(self.augmenter.draw(self._sample(samples[n], ties[n]), rng, path=path))
            yield members, draws, targets

    def _sample(self, sample: TrainingSample, tie: Tie) -> Sample:
        padding = images.as_padding(self.settings.padding_mode)
        items: dict[Hashable, Item] = {"image": Item(sample.image, "bilinear", padding)}
        if sample.answer.ndim:
            items["answer"] = Item(sample.answer, "label", padding)
        return Sample(items, dict.fromkeys(items, sample.grid), Location(tie, sample.grid))

    @torch.no_grad()
    def deformed(
        self, samples: Sequence[TrainingSample], rng: np.random.RandomState, device: torch.device
    ) -> list[TrainingSample]:
        """The samples on a device, each under a draw of its own with probability ``prob``."""
        results = [
            TrainingSample(image.to(device), answer.to(device), grid, tie) for image, answer, grid, tie in samples
        ]
        chosen = np.flatnonzero(rng.random_sample(len(samples)) < self.settings.prob).tolist()
        for members, draws, _ in self._draws(results, chosen, rng):
            for n, warped in zip(members, self.augmenter([draw.sample for draw in draws], rng, draws), strict=True):
                results[n] = results[n]._replace(image=warped["image"], answer=warped.get("answer", results[n].answer))
        return results

    def step(
        self,
        samples: Sequence[TrainingSample],
        task_loss: Callable[[Sequence[TrainingSample], Tensor], Tensor],
        rng: np.random.RandomState,
    ) -> None:
        """One step on the sum of MGAug's own loss and the task's, given the voxels that the samples are to show."""
        ordered, voxels, bounds = [], [], []
        for members, draws, targets in self._draws(samples, range(len(samples)), rng):
            ordered += [samples[n] for n in members]
            smooth = shown_voxels(draws, targets)
            # The task sees the fold-free map that training would, with the gradient of the unguarded one.
            exact = applied_voxels([outcome.deformation for outcome in self.augmenter.integrate(draws, rng)])
            voxels.append(exact + (smooth - smooth.detach()))
            bounds.append(self._bound(draws[0].path.tie.group, rng) * len(members) / len(samples))
        weight = self.settings.task_weight * (-1 if self.settings.adversarial else 1)
        self.optimiser.zero_grad()
        (weight * task_loss(ordered, torch.cat(voxels)).cpu() + sum(bounds)).backward(inputs=self.parameters)
        if not all(p.grad is None or p.grad.isfinite().all() for p in self.parameters):
            raise FloatingPointError("The augmenter's gradient is not finite. Check the network's loss for NaN.")
        self.optimiser.step()

    def _bound(self, group: int, rng: np.random.RandomState) -> Tensor:
        loss, scans = self.losses[group], self.scans[group]
        rows = rng.permutation(len(scans.shapes))[: self.model.recipe.training.batch_size]
        normal = torch.from_numpy(rng.standard_normal((len(rows), loss.normals))).float()
        return loss(rows_of(scans, rows), normal).mean()

    @torch.no_grad()
    def guard(self) -> None:
        """The task's loss is least where nothing varies, so scale each decoder back to within the allowed spread."""
        for group, first in self.first_spreads.items():
            share = spread(self.model, group) / first
            self.model.networks[group].basis.mul_(share.clamp(*self.settings.spread) / share)

    def frozen(self) -> MGAug:
        return self.model.with_networks([network.copy(trainable=False) for network in self.model.networks])


@torch.no_grad()
def spread(model: MGAug, group: int) -> Tensor:
    """How far the decoder's output varies over the prior, as a displacement, always on the same draws."""
    shapes = model.networks[group].draw(np.random.RandomState(0), _SPREAD_DRAWS, noisy=False)
    return (shapes.std(0) * displacement_scales(model.fitted.atlases[group].space)).norm().clamp(min=1e-12)
