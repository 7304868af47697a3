"""Random transforms that are safe in threads and in loader workers."""

import os

import numpy as np
from monai.transforms import InvertibleTransform, RandomizableTransform
from torch.utils.data import get_worker_info


class SeededTransform(RandomizableTransform, InvertibleTransform):
    """Each call takes one seed from ``self.R`` and keeps all else in local variables."""

    _seeded_in: int | None = None

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> SeededTransform:
        self._seeded_in = os.getpid()
        super().set_random_state(seed, state)
        return self

    def randomize(self, data: object = None) -> None:
        """Nothing is drawn ahead of a call: a draw kept on the transform would be shared between threads."""

    def _generator(self) -> np.random.RandomState:
        seed = [int(self.R.random_sample() * 2**53)]
        worker = get_worker_info()
        if worker is not None and self._seeded_in != os.getpid():
            # Torch's own loader hands every worker, in every epoch, a copy of the same state.
            seed.append(worker.seed)
        return np.random.RandomState(np.random.PCG64(seed))
