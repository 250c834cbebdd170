"""Limits on the size, nesting and expansion of configs and data files.

Each is checked before the memory that it guards is allocated.
"""

from pathlib import Path

from smcgpu.errors import ModelError

MAX_DATA_BYTES = 2**30
MAX_CELLS = MAX_DATA_BYTES // 8
MAX_EMPTY_CELLS = 10**6  # in any table
MAX_CELLS_PER_VALUE = 100  # beyond those
MAX_FILLED_ROWS = 10**7
MAX_DEPTH = 32
MAX_CONFIG_BYTES = 2**24
MAX_ALIAS_VALUES = 200_000
MAX_RUNS = 100_000
MAX_SWEEP_VALUES = 5 * 10**7


def check_file_size(path: Path, unpacked_bytes: int | None = None) -> None:
    """Raise `ModelError` if the data file, or its `unpacked_bytes`, exceeds `MAX_DATA_BYTES`."""
    byte_count = get_file_size(path) if unpacked_bytes is None else unpacked_bytes
    if byte_count > MAX_DATA_BYTES:
        raise ModelError(
            f"{path} holds {byte_count / 2**30:.3g} GiB, and the limit is {MAX_DATA_BYTES >> 30}. "
            "Keep only the columns that are needed, or feed a smcgpu.Stream from Python."
        )


def get_file_size(path: Path) -> int:
    """Return the size in bytes of a regular file. A device or a pipe has none to check."""
    byte_count = path.stat().st_size
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file.")
    return byte_count


def check_cell_count(
    location: str | Path, shape: tuple[int, int], value_count: int, hint: str
) -> None:
    """Raise `ModelError` if a table of `shape` is too large, or too sparse for its values."""
    row_count, column_count = shape
    limit = min(MAX_CELLS, MAX_EMPTY_CELLS + MAX_CELLS_PER_VALUE * value_count)
    if row_count * column_count > limit:
        raise ModelError(
            f"{location} expands to {row_count:,} rows by {column_count:,} columns, counting empty "
            f"cells, and the limit for {value_count:,} values is {limit:,} cells. {hint}"
        )


def build_depth_error(location: str | Path) -> ModelError:
    return ModelError(
        f"{location} is nested more than {MAX_DEPTH} levels deep, which is the limit."
    )
