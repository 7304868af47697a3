"""Alternate between the user's network and the augmenter."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.networks.utils import one_hot
from torch import Tensor, nn
from tqdm.auto import tqdm

from monai_geoaug.atlas.fitting import cohort_of
from monai_geoaug.checks import whole
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.mgaug.settings import MOST_STEPS
from monai_geoaug.models.mgaug.shapes import read
from monai_geoaug.registration.pair import registering
from monai_geoaug.training.samples import Task, TrainingSample, samples_of
from monai_geoaug.training.settings import JointSettings
from monai_geoaug.training.tasks import LOSSES, check_outputs
from monai_geoaug.training.trainable_model import TrainableModel

_VOXELS_AHEAD = 1 << 19  # Small images are deformed for several steps at once, which shares the cost of shooting.


def _epochs(samples: Sequence[TrainingSample], rng: np.random.RandomState) -> Iterator[TrainingSample]:
    while True:
        yield from (samples[n] for n in rng.permutation(len(samples)))


def train_jointly(
    model: MGAug,
    network: nn.Module,
    data: Any,
    *,
    task: Task,
    optimizer: torch.optim.Optimizer,
    steps: int,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    settings: JointSettings | None = None,
    fold: Fold = None,
    transform: Any = None,
    label_affine: LabelAffine = None,
    class_key: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> MGAug:
    """Train ``network`` in place on deformed samples, in turns with the model that deforms them.

    Args:
        model: where the augmenter starts. It is not changed.
        network: from a batch of images to logits, on any device.
        data: as for ``MGAug.fit``, with that fit's keys. All of it is kept in memory. Scans with no segmentation
            train the augmenter only.
        task: ``"classification"`` (equation 15) or ``"segmentation"`` (equation 16).
        optimizer: the network's.
        steps: how many steps the network takes.
        scheduler: stepped after each of those.
        loss: in place of the equation's. It gets the logits, and classes or (batch, classes, *spatial) shares.
        settings: the turns, the task's weight and the augmentation.
        fold: the fold of ``data`` to hold out, as for ``fit``.
        transform: deterministic preprocessing, which leaves images as the network takes them, all of one shape.
        label_affine: as for ``fit``.
        class_key: where a sample has the index of its class, if the model was not fitted with one.
        seed: of the batches and the draws.
        progress: show a progress bar.

    Returns:
        The augmenter as it ended: a frozen model like any other.

    Raises:
        TypeError: the model is no ``MGAug``.
        ValueError: the images differ in shape, or the network has too few outputs.

    Example::

        optimizer = torch.optim.Adam(network.parameters())
        train_jointly(model, network, train_files, task="segmentation", optimizer=optimizer, steps=1000)
    """
    if not isinstance(model, MGAug):
        raise TypeError(f"Only an MGAug can learn from a task, not a {type(model).__name__}. Use MGAug.fit.")
    if task not in LOSSES:
        raise ValueError(f"task must be one of {sorted(LOSSES)}, not {task!r}.")
    steps, settings, criterion = whole("steps", steps, 1, MOST_STEPS), settings or JointSettings(), loss or LOSSES[task]
    cohort = cohort_of(
        data,
        replace(model.fitted.options, class_key=class_key or model.class_key),
        transform,
        fold=fold,
        label_affine=label_affine,
    )
    with registering():
        likelihoods = [Likelihood(atlas) for atlas in model.fitted.atlases]
        samples, scans = samples_of(model, cohort, task, likelihoods)
        trainable = TrainableModel(model, scans, likelihoods, settings)
    highest, tied = max(int(sample.answer.max()) for sample in samples), [sample for sample in samples if sample.tie]
    rng, device = np.random.RandomState(seed), next(network.parameters()).device
    stream, size = _epochs(samples, rng), settings.batch_size

    def task_loss(batch: Sequence[TrainingSample], voxels: Tensor | None = None) -> Tensor:
        def shown(values: Tensor) -> Tensor:
            return values if voxels is None else read(values, voxels.to(device), settings.padding_mode)

        logits = network(shown(torch.stack([sample.image for sample in batch]).to(device)))
        answers = torch.stack([sample.answer for sample in batch]).to(device)
        check_outputs(logits, highest)
        # Labels move with their image, or the gradient would be that of sliding one over the other.
        return criterion(logits, shown(one_hot(answers, logits.shape[1])) if task == "segmentation" else answers.long())

    def batches(count: int) -> Iterator[list[TrainingSample]]:
        ahead = max(_VOXELS_AHEAD // (size * samples[0].image.numel()), 1)
        for first in range(0, count, ahead):
            drawn = trainable.deformed(list(itertools.islice(stream, size * min(ahead, count - first))), rng, device)
            yield from (drawn[at : at + size] for at in range(0, len(drawn), size))

    with torch.enable_grad(), tqdm(desc="Training", total=steps, unit="step", disable=not progress) as bar:
        for done in range(0, steps, settings.network_steps):
            if done and settings.augmenter_steps:
                network.eval()  # Its running statistics are no business of the augmenter's.
                for _ in range(settings.augmenter_steps):
                    trainable.step([tied[n] for n in rng.randint(len(tied), size=size)], task_loss, rng)
                trainable.guard()
            network.train()
            for batch in batches(min(settings.network_steps, steps - done)):
                optimizer.zero_grad()
                value = task_loss(batch)
                value.backward()
                optimizer.step()
                if scheduler is not None:
                    scheduler.step()
                bar.update()
            bar.set_postfix(loss=f"{value.item():.3f}")
    return trainable.frozen()
