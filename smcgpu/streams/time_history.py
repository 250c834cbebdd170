"""The latest times that a stream has taken, against which it validates the next ones."""

import datetime
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from smcgpu.inference import time_index

_HISTORY_LENGTH = 64  # enough to recognize business days with holidays


class TimeHistory(NamedTuple):
    """Immutable, so that a call that raises leaves the stream unchanged."""

    times: np.ndarray | None = None
    is_regular: bool = False  # whether the next block must continue the spacing of `times`
    has_row_numbers: bool = False  # so that row numbers 1000 to 2999 are not taken for years

    def append_block(self, index: Any, inputs: Mapping[str, Any]) -> "TimeHistory":
        """Validate a block's pandas index, or None. Intervals in `inputs` allow any spacing."""
        if index is None:
            return self._replace(is_regular=False) if self.is_regular else self
        return self._append_index(index, inputs, is_regular=not inputs)

    def append_row(self, row: Any, inputs: Any) -> "TimeHistory":
        """Validate the `name` of a pandas row for order alone, since a bad row may be skipped."""
        label = getattr(row, "name", getattr(inputs, "name", None))
        is_time = isinstance(label, numbers.Real | datetime.date | datetime.timedelta | str)
        if not is_time and not hasattr(label, "ordinal"):
            return self.append_block(None, {})
        import pandas as pd

        return self._append_index(pd.Index([label]), {}, is_regular=False)

    def serialize(self) -> dict[str, Any]:
        """Return plain values, which a checkpoint can hold."""
        if self.times is None:
            return self._asdict()
        values = self.times.astype(np.int64) if self.times.dtype.kind in "mM" else self.times
        return self._asdict() | {"times": (self.times.dtype.str, values.tolist())}

    @staticmethod
    def deserialize(fields: Mapping[str, Any]) -> "TimeHistory":
        """Invert `serialize`. Empty `fields` give an empty history."""
        history = TimeHistory(**fields)
        if fields.get("times") is None:
            return history
        dtype, values = fields["times"]
        return history._replace(times=np.array(values).astype(dtype))

    def _append_index(
        self, index: Any, inputs: Mapping[str, Any], is_regular: bool
    ) -> "TimeHistory":
        is_unnamed_integer = index.name is None and index.dtype.kind in "iu"
        if is_unnamed_integer and (self.has_row_numbers or time_index.has_row_numbers(index)):
            return TimeHistory(self.times, has_row_numbers=True)
        if (times := time_index.extract_times(index)) is None:
            time_index.check_time_index(index, inputs)  # levels such as (year, month)
            return self._replace(is_regular=False)
        previous = times[:0]
        if self.times is not None and _get_kind(self.times) == _get_kind(times):
            previous = self.times
        if self.is_regular and is_regular and not _continues_frequency(index, previous):
            latest = np.concatenate([previous, times])
            violation = time_index.find_violation(latest, {})
        else:
            if len(index) > 1:
                time_index.check_time_index(index, inputs)
            previous, latest = previous[-1:], times
            boundary = np.concatenate([previous, times[:1]])
            violation = time_index.find_violation(boundary, {}, ignore_spacing=True)
        if violation:
            row_index = max(violation.row_index - len(previous), 0)
            last_label = index[row_index - 1] if row_index else f"the stream's {previous[-1]}"
            raise violation.build_error(index[row_index], last_label, row_index)
        return TimeHistory(latest[-_HISTORY_LENGTH:].copy(), is_regular)


def _continues_frequency(index: Any, previous: np.ndarray) -> bool:
    if not time_index.has_frequency(index):
        return False
    expected: Any = time_index.extract_times(type(index)([index[0] - index.freq]))
    return np.array_equal(previous[-1:], expected)


def _get_kind(times: np.ndarray) -> str:
    return "f" if times.dtype.kind in "iu" else times.dtype.kind
