"""What every model of deformations offers."""

import functools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.in_plane import InPlane
from monai_geoaug.augment.integration import FoldCount
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import Sample
from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.geometry.images import Image
from monai_geoaug.io import read_image, storage
from monai_geoaug.io.storage import State
from monai_geoaug.placement.locate import locate
from monai_geoaug.placement.tie import Tie


def _in_memory(image: Any) -> Image:
    return image if isinstance(image, Image) else read_image(image)


class Model(ABC):
    """An immutable distribution of deformations. Copies of a transform, and threads, share one.

    Attributes:
        t_range: the default range of t, at 0 of which a scan is unchanged and at 1 has its target's shape.
        num_targets: how many shapes are mixed into a target by default.
        dims: 2 or 3, or None for a model that takes both.

    Example::

        model = load_model("brain-t1")
        transform = RandGeodesicDeformd(["image", "label"], model)
    """

    kind: ClassVar[str]
    """The name under which its files are opened."""
    t_range: ClassVar[tuple[float, float]] = (0.0, 1.5)
    num_targets: ClassVar[int] = 1
    """With that t, draws vary as much as the cohort: the means of (1 - t)^2 and t^2 add up to one."""
    view_t_range: ClassVar[tuple[float, float]] = (0.5, 1.2)
    view_num_targets: ClassVar[int] = 2
    """Test-time views are more typical than that, since a network is at its best on typical shapes."""
    dims: int | None = None
    id_key: str | None = None
    class_key: str | None = None
    template_grid: Grid | None = None
    preprocessed: bool = False
    """Whether the fit's scans went through a transform."""

    @abstractmethod
    def state(self) -> State:
        """All that a file must hold."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Model: ...

    @abstractmethod
    def look_up(self, image: Image, scan_id: Any = None, *, sure: bool = False) -> Tie | None:
        """The image's tie if it needs no registration. With ``sure``, an id counts only if it leaves no doubt."""

    @abstractmethod
    def register(self, image: Image, *, group: Any = None, device: Any = None) -> Tie:
        """The image's tie, found afresh. One that is not believed is flagged as ``failed``."""

    @abstractmethod
    def _path(self, tie: Tie, rng: np.random.RandomState, t: float, num_targets: int, blind: bool) -> GeodesicPath: ...

    def fault(self, tie: Tie) -> str:
        """Why a failed tie is not believed."""
        return "it has no structure to compare"

    @functools.cached_property
    def warned(self) -> set[str]:
        """The scans whose failure this process has warned of."""
        return set()

    def was_in_memory(self, tie: Tie) -> bool:
        """Whether this scan was fitted as a MetaTensor that no file vouched for either."""
        return False

    def reader_frame(self, image: Image, tie: Tie, grid: Grid) -> np.ndarray | None:
        """For a fitted scan whose reader has another world than the fit's had, the affine from the one to the other."""
        return None

    def tie(
        self, image: Any, *, scan_id: Any = None, group: Any = None, device: Any = None, blind: bool = False
    ) -> Tie:
        """Where a scan lies in this model: a look-up for one that was in the fit, a registration for any other.

        Args:
            image: a path or a channel-first MetaTensor.
            scan_id: its value under the fit's ``id_key``.
            group: its class, for a model fitted with ``class_key``. Without it the most similar template is chosen.
            device: where to register.
            blind: use nothing that came from the scan's labels or class, even if it was in the fit.

        Returns:
            The scan's ``Tie``, which the transforms, the inferer and ``sample`` take.

        Raises:
            PlacementError: the scan does not register, has lost its affine, or has other dimensions or channels.

        Example::

            print(model.tie("new.nii.gz").score)
        """
        how = {"scan_id": scan_id, "group": group, "device": device, "blind": blind}
        return locate(self, _in_memory(image), register=True, **how).signed_tie()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Sixteen hex digits that identify the model's content. Saving and loading keep them."""
        return storage.checksum(self.kind, self.state())[:16]

    @functools.cached_property
    def folds(self) -> FoldCount:
        """How often draws had to be refined or shortened so as not to fold."""
        return FoldCount()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, atomically.

        Args:
            path: the file, which is replaced if it exists. Missing folders are made.

        Raises:
            OSError: it cannot be written. Any earlier file is then left as it was.

        Example::

            model.save("liver.safetensors")
        """
        storage.write(path, self.kind, self.state())

    def draw(
        self,
        tie: Tie,
        rng: np.random.RandomState,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        *,
        blind: bool = False,
    ) -> GeodesicPath:
        """Make all of a draw's random choices, on the host."""
        low, high = self.t_range if t_range is None else t_range
        path = self._path(tie, rng, low + (high - low) * rng.random_sample(), num_targets or self.num_targets, blind)
        return self.bounded(path, high, blind) if t_range is None else path

    def bounded(self, path: GeodesicPath, most_t: float, blind: bool) -> GeodesicPath:
        """A path from a default range of t that ends at ``most_t``, held to what this model's cohort allows."""
        return path

    def sample(
        self,
        image: Any,
        rng: np.random.RandomState,
        *,
        tie: Tie | Tensor | None = None,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        in_plane: InPlane = "auto",
    ) -> Deformation:
        """Draw a deformation for a scan.

        Args:
            image: a path or a channel-first MetaTensor. One that was not in the fit is registered first.
            rng: the source of all randomness.
            tie: the scan's tie, to save finding it again.
            t_range: t is uniform in it. At 0 the scan is unchanged and at 1 it has its target's shape.
            num_targets: how many scans' shapes are mixed into that target, with weights uniform on the simplex.
            in_plane: whether each slice stays in its plane. ``"auto"`` is so for slices three times as thick as pixels.

        Returns:
            A ``Deformation`` that does not fold.

        Raises:
            PlacementError: the scan does not register, or has lost its affine.

        Example::

            deformation = model.sample("scan.nii.gz", np.random.RandomState(0), t_range=(1, 1))
        """
        if not hasattr(rng, "random_sample"):
            raise TypeError(f"rng must be a numpy.random.RandomState, not {type(rng).__name__}.")
        augmenter = Augmenter(model=self, t_range=t_range, num_targets=num_targets, in_plane=in_plane)
        sample = Sample(
            {},
            {},
            locate(self, _in_memory(image), tie=tie, register=True, on_failure="raise" if tie is None else "random"),
        )
        (outcome,) = augmenter.integrate([augmenter.draw(sample, rng)], rng)
        return outcome.deformation.seen_from(sample.location.frame)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # As its file would hold it, so that a pipeline's hash is the same in every run. Tensors are pickled with their
        # address, and each would cost a loader worker a file descriptor.
        config, tensors = self.state()
        arrays = {name: tensor.contiguous().numpy() for name, tensor in sorted(tensors.items())}
        text = json.dumps(config, sort_keys=True, default=np.generic.item)
        return _unpickled, (type(self), text, arrays, self.fingerprint)


def _unpickled(kind: type[Model], config: str, arrays: dict[str, np.ndarray], fingerprint: str) -> Model:
    tensors = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in arrays.items()}
    model = kind.from_state(State(json.loads(config), tensors))
    model.__dict__["fingerprint"] = fingerprint
    return model
