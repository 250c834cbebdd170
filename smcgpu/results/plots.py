"""Pictures of results. They are built without pyplot, so they need no display."""

import io
import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from smcgpu.results.groups import ROW, SAMPLES, Contents, Variable
from smcgpu.results.labels import indexes_in
from smcgpu.results.tables import over_time

_MOST_STATES, _MOST_SERIES, _MOST_UNKNOWNS = 6, 3, 8
_MOST_POINTS = 4000  # along an axis

Series = tuple[Any, np.ndarray]  # times and values


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain `Figure` only once pyplot is loaded."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def all_of(contents: Contents, series: dict[str, Series]) -> dict[str, Figure]:
    found = {
        "states": _states(contents, series),
        "posterior": _posterior(contents),
        "search": _search(contents),
    }
    return {name: figure for name, figure in found.items() if figure}


def series_of(data: Any, times: pd.Index | None = None) -> dict[str, Series]:
    """Each element of the data. Without `times`, they are its own labels or the rows' numbers."""
    found: dict[str, Series] = {}
    times = next(iter(indexes_in(data)), times)
    for name in () if data is None else data:
        variable = Variable((ROW,), np.asarray(data[name], float))
        own = np.arange(len(variable.values)) if times is None else _plottable(times)
        found |= {element: (own, values) for element, values in variable.elements(name)}
    return found


def _states(contents: Contents, series: dict[str, Series]) -> Figure | None:
    """The first few estimates with their bands, the data, and the effective sample size."""
    if not (estimates := over_time(contents)):
        return None
    rows = len(next(iter(estimates.values()))["mean"])
    times = pd.RangeIndex(rows) if contents.times is None else contents.times
    times, ess = _plottable(times), contents.groups.get("diagnostics", {}).get("ess")
    ess = ess if ess is not None and np.ptp(ess.values) else None
    names = sorted(estimates, key=lambda name: name not in series)[:_MOST_STATES]
    beside = {name: name for name in names if name in series}
    if len(names) == len(series) == 1 and _same_scale(estimates[names[0]], *series.values()):
        beside = dict(zip(names, series, strict=True))
    apart = [name for name in series if name not in beside.values()][:_MOST_SERIES]
    heights = [3.0] * len(names) + [2.0] * len(apart) + [1.2] * (ess is not None)
    figure, panels = _figure(heights, 0.6 if len(heights) > 2 else 1.0, sharex=True)
    for axes, name in zip(panels[:, 0], [*names, *apart], strict=False):
        if is_estimate := axes in panels[: len(names), 0]:
            _draw_estimate(axes, times, estimates[name])
        if read := beside.get(name) if is_estimate else name:
            own, values = series[read]
            own = times if len(values) == rows and "predictions" not in contents.groups else own
            axes.plot(*_thinned(own, values), ".", color="0.25", markersize=4, label="data")
        axes.set_ylabel(f"{name} and {read}" if read and read != name else name, parse_math=False)
    panels[0, 0].legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1))
    if ess is not None:
        worst = pd.Series(ess.values).rolling(_stride(rows), min_periods=1).min()
        panels[-1, 0].plot(*_thinned(times, worst.to_numpy()), color="C1", linewidth=1)
        panels[-1, 0].set(ylim=(0, 1.1 * np.nanmax([1, *worst])), ylabel="ESS")
    panels[-1, 0].set_xlabel(str(times.name or "row"), parse_math=False)
    return figure


def _posterior(contents: Contents) -> Figure | None:
    """Each unknown's histogram, and its traces if there are chains."""
    posterior, traced = contents.groups.get("posterior", {}), "rhat" in contents.groups
    elements = (e for n, x in posterior.items() if x.dims == SAMPLES for e in x.elements(n))
    if not (shown := list(itertools.islice(elements, _MOST_UNKNOWNS))):
        return None
    figure, panels = _figure([2.0] * len(shown), 0.8, ncols=1 + traced)
    for row, (name, draws) in zip(panels, shown, strict=True):
        values = draws[np.isfinite(draws)].astype(float)
        whole = values.size and (values % 1 == 0).all() and np.ptp(values) < 60
        bins = np.arange(values.min() - 0.5, values.max() + 1) if whole else 40
        row[0].hist(values, bins, histtype="stepfilled", color="C0", alpha=0.6)
        row[0].set_xlabel(name, parse_math=False)
        row[0].set(yticks=[], ylabel="draws")
        if traced:
            row[1].plot(*_thinned(np.arange(draws.shape[1]), draws.T), linewidth=0.5, alpha=0.7)
            row[1].set_xlabel("draw")
    return figure


def _search(contents: Contents) -> Figure | None:
    if "searches" not in contents.groups:
        return None
    figure, ((axes,),) = _figure([3.0], 1.0)
    axes.plot(contents.groups["diagnostics"]["trace"].values.T, linewidth=1)
    axes.set(xlabel="iteration", ylabel="log likelihood of each start")
    return figure


def _figure(heights: list[float], scale: float, **layout: Any) -> tuple[Figure, Any]:
    figure = Picture(figsize=(9, 1 + sum(heights) * scale), dpi=120, layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights, **layout)
    for axes in panels.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _draw_estimate(axes: Axes, times: Any, estimate: dict[str, np.ndarray]) -> None:
    mean, sd = estimate["mean"], estimate["sd"]
    low, high, label = mean - 2 * sd, mean + 2 * sd, "± 2 sd"
    if len(bands := {float(kind[1:]): x for kind, x in estimate.items() if kind[0] == "q"}) > 1:
        least, most = min(bands), max(bands)
        low, high, label = bands[least], bands[most], f"{100 * least:g}% to {100 * most:g}%"
    axes.plot(*_thinned(times, mean), color="C0", label="mean")
    axes.fill_between(*_thinned(times, low, high), color="C0", alpha=0.2, linewidth=0, label=label)


def _plottable(times: pd.Index) -> pd.Index:
    if isinstance(times, pd.PeriodIndex):
        return times.to_timestamp()
    return times if times.dtype.kind in "iufM" else pd.RangeIndex(len(times))


def _stride(rows: int) -> int:
    return -(-rows // _MOST_POINTS)


def _thinned(*arrays: Any) -> list[Any]:
    stride = _stride(len(arrays[0]))
    return [array[stride - 1 :: stride] for array in arrays]


def _same_scale(estimate: dict[str, np.ndarray], series: Series) -> bool:
    """Whether the data look like readings of this very state."""
    values = series[1]
    if values.shape != estimate["mean"].shape or np.isnan(values).all():
        return False
    return bool(np.nanmean((values - estimate["mean"]) ** 2) < np.nanvar(values))
