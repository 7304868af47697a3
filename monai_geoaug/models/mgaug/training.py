"""Minimise the loss with Adam: with progress, across processes, and resumably."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monai_geoaug import kernels
from monai_geoaug.execution.executor import Checkpoint, Executor, cache_key
from monai_geoaug.models.mgaug.elbo import Loss
from monai_geoaug.models.mgaug.likelihood import Likelihood, Observations
from monai_geoaug.models.mgaug.network import Network
from monai_geoaug.models.mgaug.settings import TrainingSettings

_CHECKPOINT_STEPS = 50
_MOMENTS = "step", "exp_avg", "exp_avg_sq"


def adam(parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.AdamW:
    """Its weight decay is the paper's reg(beta, theta)."""
    return torch.optim.AdamW(parameters, learning_rate, weight_decay=0.01, fused=True)


class _Run:
    """One network in training. A step's batch and noise depend on its number alone, so a checkpoint needs no seed."""

    def __init__(
        self, loss: Loss, scans: Observations, settings: TrainingSettings, seed: Sequence[int], executor: Executor
    ) -> None:
        self.loss, self.scans, self.settings, self.seed = loss, scans, settings, seed
        self.rank, self.ranks = executor.rank, executor.ranks
        self.module: nn.Module = (
            loss if executor.group is None else DistributedDataParallel(loss, process_group=executor.group)
        )
        self.parameters = dict(loss.network.named_parameters())
        self.optimiser = adam(self.parameters.values(), settings.learning_rate)

    def step(self, number: int) -> Tensor:
        settings, like, count = self.settings, self.loss.network.mean, len(self.scans.shapes)
        rng = np.random.default_rng([*self.seed, number])
        batch = rng.choice(count, min(settings.batch_size, count), replace=False)
        normal = rng.standard_normal((len(batch), self.loss.normals))
        # Every process must take part, so one that runs out of scans repeats some with no weight.
        share = math.ceil(len(batch) / self.ranks)
        own = np.arange(self.rank * share, (self.rank + 1) * share)
        weights, own = kernels.upload((own < len(batch)) * self.ranks / len(batch), like), own % len(batch)
        scans = Observations(*(kernels.upload(values[batch[own]], like) for values in self.scans[:3]))
        value = (self.module(scans, kernels.upload(normal[own], like)) * weights).sum()
        annealing = (1 + math.cos(math.pi * number / settings.steps)) / 2
        self.optimiser.param_groups[0]["lr"] = settings.learning_rate * annealing
        self.optimiser.zero_grad()
        value.backward()
        self.optimiser.step()
        return value.detach()

    def checkpoint(self) -> Checkpoint:
        moments = {
            f"{name}/{moment}": self.optimiser.state[parameter][moment]
            for name, parameter in self.parameters.items()
            for moment in _MOMENTS
        }
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in {**self.parameters, **moments}.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(checkpoint[name])
            self.optimiser.state[parameter] = {
                moment: checkpoint[f"{name}/{moment}"].to(parameter.device, copy=True) for moment in _MOMENTS
            }


def train(
    start: Network,
    likelihood: Likelihood,
    scans: Observations,
    settings: TrainingSettings,
    seed: Sequence[int],
    executor: Executor,
) -> Network:
    """``start``, trained on the observed scans on the template's device, and frozen on the host."""
    network = start.copy(trainable=True).to(likelihood.atlas.template.image.values.device)
    run = _Run(Loss(network, likelihood, settings.noise, likelihood.steps(scans)), scans, settings, seed, executor)

    def advance(problem: str | None, first: int) -> Checkpoint:
        with torch.enable_grad():
            for number in range(first, min(first + _CHECKPOINT_STEPS, settings.steps)):
                value = run.step(number)
                bar.update()
        bar.set_postfix(loss=f"{value:.0f}")
        checkpoint = run.checkpoint()
        if not all(tensor.isfinite().all() for tensor in checkpoint.values()):
            raise FloatingPointError(
                f"MGAug's training diverged by step {number + 1}. Lower learning_rate from {settings.learning_rate}."
            )
        return checkpoint

    problem = cache_key(start.state_dict(), likelihood.atlas, scans, settings, seed) if executor.cache_dir else None
    with executor.bar("Training", settings.steps, "step") as bar:
        for first in range(0, settings.steps, _CHECKPOINT_STEPS):
            run.restore(executor.cached_together(advance, problem, first))
            bar.update(min(first + _CHECKPOINT_STEPS, settings.steps) - bar.n)
    return network.cpu().copy(trainable=False)
