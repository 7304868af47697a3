"""Everything that a launch needs but the images, as one array of 64-bit words that goes up in one copy.

Sizes and strides are here rather than among a kernel's arguments, so that a new shape compiles nothing. A picture is
laid out as a volume of one plane.

| Part | Words |
|---|---|
| Header | The output's shape (3), and the programs for one item |
| Each source | Its shape (3), strides (5), channels, padding, fill value, sharpening, and where its ranges are |
| Each item | Its lattice's shape (3), where its displacement is, whether it is copied, and two 3x4 float32 matrices |
| Displacements | Float32, each (3, *lattice), and then a zero that may be read |
| Ranges | For each item and channel of a sharpened source, the least and greatest result so far, in float64 |
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from monai_geoaug.kernels import transfer
from monai_geoaug.kernels.types import LatticeMap, Source

PROGRAMS, HEADER_WORDS = map(tl.constexpr, (3, 4))
BATCH_STRIDE, CHANNEL_STRIDE, STRIDES, CHANNELS = map(tl.constexpr, (3, 4, 5, 8))
PADDING, FILL_VALUE, SHARPEN, RANGES, SOURCE_WORDS = map(tl.constexpr, (9, 10, 11, 12, 13))
FIELD, COPIED, BEFORE, AFTER, ITEM_WORDS = map(tl.constexpr, (3, 4, 5, 11, 17))
BORDER, REFLECTION, FILL = map(tl.constexpr, range(3))

_PADDINGS = {"border": BORDER.value, "reflection": REFLECTION.value}


@functools.lru_cache(maxsize=256)
def _word(value: float, dtype: torch.dtype) -> int:
    """The word whose first bytes are this value in this dtype."""
    bits = torch.tensor([value], dtype=torch.float64, device="cpu").to(dtype).view(torch.uint8)
    return int.from_bytes(bytes(bits.tolist()).ljust(8, b"\0"), "little", signed=True)


def _source_words(source: Source, ranges: int) -> list[int]:
    values, _, padding, sharpen = source
    (_, channels, *shape), (batch_stride, channel_stride, *strides) = values.shape, values.stride()
    kind, fill = (_PADDINGS[padding], 0) if isinstance(padding, str) else (FILL.value, _word(padding, values.dtype))
    layout = *(1, *shape)[-3:], batch_stride, channel_stride, *(0, *strides)[-3:]
    return [*layout, channels, kind, fill, _word(sharpen, torch.float64), ranges]


def upload(
    mappings: Sequence[LatticeMap],
    shape: Sequence[int],
    sources: Sequence[Source],
    copied: Sequence[bool],
    programs: int,
) -> Tensor:
    """The table, on the sources' device. Patches that share a displacement share its one copy."""
    first_item = HEADER_WORDS.value + SOURCE_WORDS.value * len(sources)
    end = first_field = first_item + ITEM_WORDS.value * len(mappings)
    fields: dict[int, tuple[int, Tensor]] = {}
    for mapping in mappings:
        if id(field := mapping.displacement) not in fields:
            fields[id(field)] = end, field
            end += 3 * math.prod(field.shape[1:]) // 2 + 1
    first_range, head = end, [*(1, *shape)[-3:], programs]
    for source in sources:
        head += _source_words(source, end)
        end += 2 * len(mappings) * source.values.shape[1] if source.sharpen else 0

    device = sources[0].values.device
    staged = transfer.staging(end, device)
    words = staged.numpy()
    words[:first_item] = head
    items = words[first_item:first_field].reshape(len(mappings), -1)
    items[:] = 0
    skip = 3 - len(shape)
    for item, mapping, copy in zip(items, mappings, copied, strict=True):
        field = mapping.displacement
        item[: BEFORE.value] = *(1, *field.shape[1:])[-3:], fields[id(field)][0], copy
        matrices = item[BEFORE.value :].view(np.float32).reshape(2, 3, 4)
        matrices[0, skip:, skip:], matrices[1, skip:, skip:] = mapping.before[:-1], mapping.after[:-1]
    for start, field in fields.values():
        floats, count = words[start:].view(np.float32), 3 * math.prod(field.shape[1:])
        solid = floats[:count].reshape(3, *field.shape[1:])
        solid[:skip], solid[skip:], floats[count] = 0, field.numpy(force=True), 0
    words[first_range:].view(np.float64).reshape(-1, 2)[:] = np.inf, -np.inf
    return staged.to(device, non_blocking=True)
