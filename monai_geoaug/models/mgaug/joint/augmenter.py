"""The augmenter's side of joint learning."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Resampling, images
from monai_geoaug.kernels import Source
from monai_geoaug.models.mgaug.bound import Loss
from monai_geoaug.models.mgaug.joint.samples import Sample
from monai_geoaug.models.mgaug.joint.settings import JointSettings
from monai_geoaug.models.mgaug.joint.warping import applied_voxels, shown_voxels
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.mgaug.shapes import levers
from monai_geoaug.models.mgaug.training import adam, rows_of
from monai_geoaug.models.route import Request, realise
from monai_geoaug.registration.atlas import joined

_SPREAD_DRAWS = 256


class Augmenter:
    """A trainable copy of a model. It learns on the host, whatever device its images are on."""

    def __init__(
        self, model: MGAug, samples: Sequence[Sample], likelihoods: Sequence[Likelihood], settings: JointSettings
    ) -> None:
        self.model = model.with_networks([network.copy(trainable=True) for network in model.networks])
        self.settings, self.motion = settings, settings.motion()
        self.parameters = [parameter for network in self.model.networks for parameter in network.parameters()]
        self.optimiser = adam(self.parameters, settings.learning_rate)
        self.scans, self.losses, self.first_spreads = {}, {}, {}
        for group in {sample.tie.group for sample in samples}:
            self.scans[group] = joined([sample.observed for sample in samples if sample.tie.group == group])
            steps, noise = likelihoods[group].steps(self.scans[group]), model.recipe.training.noise
            self.losses[group] = Loss(self.model.networks[group], likelihoods[group], noise, steps)
            self.first_spreads[group] = self._spread(group)

    def _requests(self, samples: Sequence[Sample], rng: np.random.RandomState) -> tuple[list[Request], Tensor]:
        """A draw for each sample of one template, and the targets of those draws."""
        targets = self.model.draw_shapes([sample.tie for sample in samples], rng)
        ts = rng.uniform(
            *(self.model.t_range if self.settings.t_range is None else self.settings.t_range), len(samples)
        )
        return [
            Request(self.model.route_to(sample.tie, target, t), sample.grid, self.motion.draw(rng, sample.grid))
            for sample, target, t in zip(samples, targets.detach(), ts.tolist(), strict=True)
        ], targets

    @torch.no_grad()
    def deformed(self, samples: Sequence[Sample], rng: np.random.RandomState, device: torch.device) -> list[Sample]:
        """The samples on a device, each under a draw of its own with probability ``prob``."""
        results = [s._replace(image=s.image.to(device), answer=_answer(s).to(device)) for s in samples]
        chosen = np.flatnonzero(rng.random_sample(len(samples)) < self.settings.prob)
        padding = images.as_padding(self.settings.padding_mode)
        for members in by_template(samples, chosen.tolist()):
            requests = self._requests([samples[n] for n in members], rng)[0]
            for n, deformation in zip(members, realise(requests, device, self.model.folds), strict=True):
                image, answer, grid = results[n].image, _answer(results[n]), results[n].grid
                sources = [Source(image, "bilinear", padding), Source(answer, "label", padding)][
                    : 1 + bool(answer.ndim)
                ]
                image, *label = deformation.resample([Resampling(source, grid, grid) for source in sources])
                results[n] = results[n]._replace(image=image, answer=label[0] if label else answer)
        return results

    def step(
        self,
        samples: Sequence[Sample],
        task_loss: Callable[[Sequence[Sample], Tensor], Tensor],
        rng: np.random.RandomState,
    ) -> None:
        """One step on the sum of MGAug's own loss and the task's, given the voxels that the samples are to show."""
        ordered, voxels, bound = [], [], torch.zeros(())
        for members in by_template(samples, range(len(samples))):
            ordered += (own := [samples[n] for n in members])
            requests, targets = self._requests(own, rng)
            smooth = shown_voxels(requests, targets)
            # The task sees the fold-free map that training would, with the gradient of the unguarded one.
            exact = applied_voxels(realise(requests, torch.device("cpu"), self.model.folds))
            voxels.append(exact + (smooth - smooth.detach()))
            bound = bound + self._bound(own[0].tie.group, rng) * len(members) / len(samples)
        weight = self.settings.task_weight * (-1 if self.settings.adversarial else 1)
        self.optimiser.zero_grad()
        (bound + weight * task_loss(ordered, torch.cat(voxels)).cpu()).backward(inputs=self.parameters)
        if not all(p.grad is None or p.grad.isfinite().all() for p in self.parameters):
            raise FloatingPointError("The augmenter's gradient is not finite. Check the network's loss for NaN.")
        self.optimiser.step()

    def _bound(self, group: int, rng: np.random.RandomState) -> Tensor:
        loss, scans = self.losses[group], self.scans[group]
        rows = rng.permutation(len(scans["shapes"]))[: self.model.recipe.training.batch_size]
        normal = torch.from_numpy(rng.standard_normal((len(rows), loss.normals))).float()
        return loss(rows_of(scans, rows, normal), normal).mean()

    @torch.no_grad()
    def _spread(self, group: int) -> Tensor:
        """The size of the decoder's variation over the prior, always on the same draws."""
        shapes = self.model.networks[group].draw(np.random.RandomState(0), _SPREAD_DRAWS, noisy=False)
        return (shapes.std(0) * levers(self.model.fitted.atlases[group].space)).norm().clamp(min=1e-12)

    @torch.no_grad()
    def guard(self) -> None:
        """The task's loss is least where nothing varies, so scale each decoder back to within the allowed spread."""
        for group, first in self.first_spreads.items():
            share = self._spread(group) / first
            self.model.networks[group].basis.mul_(share.clamp(*self.settings.spread) / share)

    def frozen(self) -> MGAug:
        return self.model.with_networks([network.copy(trainable=False) for network in self.model.networks])


def _answer(sample: Sample) -> Tensor:
    assert sample.answer is not None
    return sample.answer


def by_template(samples: Sequence[Sample], chosen: Sequence[int]) -> list[list[int]]:
    groups = sorted({samples[n].tie.group for n in chosen})
    return [[n for n in chosen if samples[n].tie.group == group] for group in groups]
