"""What any result can be turned into. pandas, xarray and matplotlib load only when asked for."""

import abc
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smcgpu.errors import ModelError
from smcgpu.results.groups import Contents
from smcgpu.results.metadata import Metadata

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure


class Views(Metadata, abc.ABC):
    def to_pandas(self) -> "pd.DataFrame":
        """A line for each row of data or, from a parameter method, for each draw or start."""
        from smcgpu.results import tables

        return tables.to_pandas(self.contents())

    def summary(self) -> "pd.DataFrame":
        """A line for each element of each unknown, or if there are none, of the last state."""
        from smcgpu.results import tables

        return tables.summary(self.contents())

    def to_xarray(self) -> "xr.DataTree":
        """Everything. The group "posterior" has equally weighted draws, as ArviZ expects."""
        from smcgpu.results import trees

        return trees.to_xarray(self.contents())

    def save(self, path: str | os.PathLike[str]) -> None:
        """As netCDF, for `xarray.open_datatree` or ArviZ. A file there is replaced whole."""
        from smcgpu.results import trees

        trees.save(self.to_xarray(), Path(path))

    def plot(self, data: Any = None) -> "Figure":
        """The estimates over time, with `data` if it is given; or else the unknowns."""
        plots = self.plots(data)
        if not plots:
            raise ModelError("This result has nothing to plot.")
        return next(iter(plots.values()))

    def plots(self, data: Any = None) -> "dict[str, Figure]":
        """Those of "states", "posterior" and "search" that this result has."""
        from smcgpu.results import plots

        return plots.all_of(self.contents(), plots.series_of(data))

    def contents(self) -> Contents:
        if np.ndim(getattr(self, "status", 0)):
            raise ModelError(
                "This is a batch of results. Take one, as in jax.tree.map(lambda x: x[0], result)."
            )
        contents = self._contents()
        figures: dict[str, Any] = contents.figures | {"precision": self.precision}
        if self.precision_reason is not None:
            figures["precision_reason"] = self.precision_reason
        return contents._replace(figures=figures, times=self.times and self.times.to_pandas())

    @abc.abstractmethod
    def _contents(self) -> Contents:
        """All but the times."""
