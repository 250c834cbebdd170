"""The user's own labels for the rows, which a result carries to its tables and plots."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Times:
    """A pandas index or a range of rows, made fit to be a static part of a pytree."""

    index: Any

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Times) and self.to_pandas().identical(other.to_pandas())

    def to_pandas(self) -> Any:
        import pandas as pd  # slow to load

        return pd.Index(self.index, name="row") if isinstance(self.index, range) else self.index

    def following(self, count: int) -> "Times | None":
        """The next labels, if these have a pattern."""
        import pandas as pd

        index, steps = self.index, pd.RangeIndex(1, count + 1, name=self.index.name)
        if isinstance(index, pd.PeriodIndex):
            return Times(pd.period_range(index[-1] + 1, periods=count, name=index.name))
        if isinstance(index, pd.DatetimeIndex):
            pattern = index.freq or (pd.infer_freq(index) if len(index) > 2 else None)
            if pattern is None:
                return None
            return Times(
                pd.date_range(index[-1], periods=count + 1, freq=pattern, name=index.name)[1:]
            )
        if len(index) < 2 or index.dtype.kind not in "iuf":
            return None
        moves = index[1:] - index[:-1]
        even = moves.max() - moves.min() < 0.01 * moves.min()
        return Times(index[-1] + steps * moves[-1]) if even else None


def indexes_in(*tables: Any) -> list[Any]:
    """Those of pandas frames, and of series in dicts."""
    parts = [p for t in tables for p in (t.values() if isinstance(t, Mapping) else [t])]
    return [part.index for part in parts if hasattr(part, "iloc")]


def labelled(result: Any, *tables: Any) -> Any:
    """With the labels that the first of some tables has."""
    indexes = indexes_in(*tables)
    return dataclasses.replace(result, times=Times(indexes[0])) if indexes else result
