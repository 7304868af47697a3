"""What every model of deformations offers."""

import functools
import json
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.augment.path import Draw, FoldCount, GeodesicPath, realise
from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.geometry.images import Image, file_name, voxels
from monai_geoaug.geometry.provenance import LabelAffine, PlacementError, believed_grid, companion_grid, grid_in
from monai_geoaug.io import read_image, storage
from monai_geoaug.io.storage import State
from monai_geoaug.placement import signature
from monai_geoaug.placement.tie import Tie


class UnknownScanError(PlacementError):
    """The model does not know a scan, or cannot register it. Any other ``PlacementError`` is the pipeline's mistake."""


class Location(NamedTuple):
    """A tied image's grid. ``frame`` is the affine to that world from the image's own, if its reader has another."""

    tie: Tie
    grid: Grid
    frame: np.ndarray | None = None

    def grid_of(self, image: Image, reference: Image, key: Any, is_label: bool, label_affine: LabelAffine) -> Grid:
        """The grid of another key of the sample whose ``reference`` image this is."""
        grid = self.grid if self.frame is None else grid_in(reference, self.grid.dims)
        name = f"{key!r} ({file_name(image, 'in memory')})"
        own = companion_grid(image, reference, grid, name=name, is_label=is_label, label_affine=label_affine)
        return self.grid if own is grid else own if self.frame is None else own.transformed(self.frame)

    def in_own_world(self, deformation: Deformation) -> Deformation:
        """A deformation of the scan, in the world of the image's own affine."""
        return deformation if self.frame is None else deformation.seen_from(self.frame)


def check_draw_options(t_range: Sequence[float] | None, num_targets: int | None) -> None:
    pair = isinstance(t_range, Sequence | np.ndarray) and len(t_range) == 2
    if t_range is not None and not (pair and all(map(math.isfinite, t_range)) and t_range[0] <= t_range[1]):
        raise ValueError(f"t_range must be a finite (low, high) pair, such as (0, 1.5), not {t_range!r}.")
    if num_targets is not None and not (isinstance(num_targets, numbers.Integral) and num_targets >= 1):
        raise ValueError(f"num_targets must be a whole number from 1 up, not {num_targets!r}.")


def loaded(image: Any) -> Image:
    """An image in memory, given one, or its path, or the paths of its channels."""
    return image if isinstance(image, Image) else read_image(image)


def _why_unknown(image: Image, scan_id: Any) -> str:
    name = file_name(image)
    if scan_id is not None:
        return (
            f"No fitted scan with the id {scan_id!r} looks like {name or 'the image'}: the id is new or was used "
            "twice, or the image has no metadata and was flipped or cropped"
        )
    if not name:
        return (
            "The image cannot be recognised: it has no file name in its metadata (PersistentDataset and "
            "set_track_meta(False) drop it), and no known id"
        )
    if not os.path.exists(os.path.expanduser(name)):
        return f"{name} is no longer there, so the image that was loaded from it cannot be recognised"
    return f"{name} was not among the scans that this model was fitted on"


class Model(ABC):
    """An immutable distribution of deformations. Copies of a transform, and threads, share one."""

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

    @abstractmethod
    def state(self) -> State:
        """All that a file must hold."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Model: ...

    @abstractmethod
    def look_up(self, image: Image, scan_id: Any = None) -> Tie | None:
        """The image's tie if it needs no registration."""

    @abstractmethod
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
        """

    @abstractmethod
    def _path(self, tie: Tie, rng: np.random.RandomState, t: float, num_targets: int, blind: bool) -> GeodesicPath: ...

    def trusts_affine(self, tie: Tie) -> bool:
        """Whether this scan was fitted as a MetaTensor that no file vouched for either."""
        return False

    def reader_frame(self, image: Image, tie: Tie, grid: Grid) -> np.ndarray | None:
        """For a fitted scan whose reader has another world than the fit's had, the affine from the one to the other."""
        return None

    @functools.cached_property
    def checks(self) -> signature.DeviceChecks:
        return signature.DeviceChecks()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Sixteen hex digits that identify the model's content. Saving and loading keep them."""
        return storage.checksum(self.kind, self.state())[:16]

    @functools.cached_property
    def folds(self) -> FoldCount:
        """How often draws had to be refined or shortened so as not to fold."""
        return FoldCount()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, atomically."""
        storage.write(path, self.kind, self.state())

    def own(self, tie: Tie | Tensor | np.ndarray) -> Tie:
        """``tie``, unpacked if need be, once it is known to belong to this model."""
        tie = tie if isinstance(tie, Tie) else Tie.from_tensor(tie)
        if tie.model != self.fingerprint:
            raise PlacementError(
                "The scan was tied to another model. Give GeodesicAlignd the same model as this step, and clear "
                "any PersistentDataset cache made with an earlier one."
            )
        return tie

    def place(
        self, image: Image, tie: Tie | Tensor | None = None, scan_id: Any = None, *, trust_affine: bool = False
    ) -> Location:
        """Tie an image without registering it, and find its grid. ``trust_affine`` vouches for the image's own."""
        found = self.look_up(image, scan_id) if tie is None else self.own(tie)
        if found is None:
            grid_in(image, self.dims)
            raise UnknownScanError(
                f"{_why_unknown(image, scan_id)}. Add GeodesicAlignd(keys, model) earlier in the pipeline, ahead of "
                "the random transforms."
            )
        if not found.signature.numel():
            return Location(found, grid_in(image, self.dims))
        view = found.view
        grid = believed_grid(image, view.dims, expected=view if trust_affine or self.trusts_affine(found) else None)
        if grid is None:
            if (shape := grid_in(image, view.dims).shape) != view.shape:
                raise signature.changed(f"its shape has changed from {view.shape} to {shape}")
            check = functools.partial(signature.check_orientation, found.signature, shape)
            self.checks.submit(voxels(image).device, functools.partial(signature.read, image, view), check)
            return Location(found, view)
        frame = self.reader_frame(image, found, grid)
        grid = grid if frame is None else grid.transformed(frame)
        if grid.matches(view):
            return Location(found, view, frame)  # The very grid that it gets without metadata, for equal results.
        if not grid.overlaps(view):
            raise PlacementError(
                "The image's affine puts it outside the scan that it was tied as. Keep the affine as it was loaded, "
                "or put GeodesicAlignd after the step that changes it."
            )
        return Location(found, grid, frame)

    def tie_and_place(
        self, image: Image, *, scan_id: Any = None, group: Any = None, device: Any = None, blind: bool = False
    ) -> Location:
        """``tie``, together with the image's grid. The checks have passed."""
        return self._recognised(image, scan_id, blind) or self._place_own(
            image, self.tie(image, scan_id=scan_id, group=group, device=device, blind=blind)
        )

    def _recognised(self, image: Image, scan_id: Any, blind: bool) -> Location | None:
        """``tie_and_place`` for a scan that was in the fit and needs no registration."""
        return None

    def _place_own(self, image: Image, tie: Tie) -> Location:
        """Place the scan that a tie was made from. An affine that gives the tie's own grid needs no other proof."""
        return self.place(image, tie, trust_affine=tie.view.matches(grid_in(image, tie.view.dims)))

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
        return self._path(tie, rng, low + (high - low) * rng.random_sample(), num_targets or self.num_targets, blind)

    def sample(
        self,
        image: Any,
        rng: np.random.RandomState,
        *,
        tie: Tie | Tensor | None = None,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
    ) -> Deformation:
        """Draw a deformation for a scan.

        Args:
            image: a path or a channel-first MetaTensor. One that was not in the fit is registered first.
            rng: the source of all randomness.
            tie: the scan's tie, to save finding it again.
            t_range: t is uniform in it. At 0 the scan is unchanged and at 1 it has its target's shape.
            num_targets: how many scans' shapes are mixed into that target, with weights uniform on the simplex.
        """
        if not hasattr(rng, "random_sample"):
            raise TypeError(f"rng must be a numpy.random.RandomState, not {type(rng).__name__}.")
        check_draw_options(t_range, num_targets)
        image = loaded(image)
        location = self.place(image, (self.look_up(image) or self.tie(image)) if tie is None else tie)
        return self._realised(self.draw(location.tie, rng, t_range, num_targets), location)

    def _realised(self, path: GeodesicPath, location: Location) -> Deformation:
        return location.in_own_world(realise([Draw(path, location.grid)], self.folds)[0])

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
