"""Columns of parquet tables as arrays."""

from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from onav.support.files import refuse_lfs_pointer


def _require_columns(names: list[str], known: list[str]) -> None:
    for name in set(names).difference(known):
        raise ValueError(f"its table has no column {name}, only {', '.join(known)}")


def read_table(file: Path | IO[bytes], columns: list[str] | None = None) -> pa.Table:
    if isinstance(file, Path):
        refuse_lfs_pointer(file)
        with file.open("rb") as stream:
            return read_table(stream, columns)
    reader = pq.ParquetFile(file)
    _require_columns(columns or [], reader.schema_arrow.names)
    return reader.read(columns, use_threads=False)


def read_rows_of(file: IO[bytes], episode: int, columns: list[str]) -> pa.Table:
    """Return one episode's rows. Of a file with many, only the groups that may hold it are read."""
    reader = pq.ParquetFile(file)
    columns = list(dict.fromkeys(["episode_index", *columns]))
    _require_columns(columns, reader.schema_arrow.names)
    place = [each.path for each in reader.schema].index("episode_index")
    groups = []
    for group in range(reader.num_row_groups):
        known = reader.metadata.row_group(group).column(place).statistics
        if not (known and known.has_min_max) or known.min <= episode <= known.max:
            groups.append(group)
    table = reader.read_row_groups(groups, columns, use_threads=False)
    return table.filter(pc.equal(table["episode_index"], episode))


def numbers_in(table: pa.Table, name: str) -> np.ndarray:
    """Return a column as [rows, values], however its lists are nested. A null is NaN."""
    _require_columns([name], table.column_names)
    column = table[name].combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while hasattr(column.type, "value_type"):
        if column.null_count:
            raise ValueError(f"its column {name} has an empty row")
        column = column.flatten()
    if len(column) % max(1, table.num_rows):
        raise ValueError(f"the rows of its column {name} differ in length")
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(values.reshape(table.num_rows, -1))


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """Return [T] from a column [T, 1] of discrete actions."""
    if values.shape[1] != 1 or not (values == values.round()).all():
        raise ValueError(f"{name} must be one whole number for each step")
    return values[:, 0].astype(int)
