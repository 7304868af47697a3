"""Records whose fields are tensors with one row for each scan. A field that a record lacks is None."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def columns(table: Any) -> dict[str, Tensor]:
    """The tensors of a named tuple or a dictionary, by their names."""
    named = table if isinstance(table, Mapping) else table._asdict()
    return {name: values for name, values in named.items() if values is not None}


def rows_of[Table](table: Table, rows: Any) -> Table:
    return type(table)(**{name: values[rows] for name, values in columns(table).items()})


def concatenate[Table](tables: Sequence[Table]) -> Table:
    return type(tables[0])(**{name: torch.cat([columns(each)[name] for each in tables]) for name in columns(tables[0])})


def with_rows[Table](table: Table | None, length: int, rows: Sequence[int], batch: Table) -> Table:
    """Copy a batch into these rows of a table, which is made at its full length if there is none yet.

    Batches kept for joining would be held twice, and the heap would keep their space once they were freed.
    """
    if table is None:
        table = type(batch)(**{name: each.new_empty(length, *each.shape[1:]) for name, each in columns(batch).items()})
    for name, values in columns(batch).items():
        columns(table)[name][list(rows)] = values
    return table
