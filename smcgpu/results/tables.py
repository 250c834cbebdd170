"""Results as pandas frames."""

import numpy as np
import pandas as pd

from smcgpu.results.groups import (
    ROW,
    SAMPLES,
    Contents,
    Estimate,
    Group,
    assign_table_names,
    make_unique_name,
    split_elements,
)


def to_pandas(contents: Contents) -> pd.DataFrame:
    """Return the main table. No level of its index has a column's name, as a CSV header needs."""
    frame = _build_frame(contents)
    return frame.rename_axis([make_unique_name(name, frame.columns) for name in frame.index.names])


def _build_frame(contents: Contents) -> pd.DataFrame:
    groups, times = contents.groups, contents.times
    if "searches" in groups:
        return pd.DataFrame(_columns(groups["searches"], ("start",))).rename_axis("start")
    found, draws = over_time(contents), _columns(groups.get("posterior", {}), SAMPLES)
    if draws and (not found or "rhat" in groups):
        shape = next(iter(draws.values())).shape
        index = pd.MultiIndex.from_product(list(map(range, shape)), names=SAMPLES)
        return pd.DataFrame({name: x.ravel() for name, x in draws.items()}, index)
    columns = {f"{name}_{kind}": x for name, each in found.items() for kind, x in each.items()}
    frame = pd.DataFrame(columns | _columns(groups.get("diagnostics", {}), (ROW,)), times)
    return frame.rename_axis(ROW) if times is None else frame


def summary(contents: Contents) -> pd.DataFrame:
    if len(unknowns := of_unknowns(contents)):
        return unknowns
    rows = over_time(contents).items()
    return _by_name({name: {kind: x[-1] for kind, x in each.items()} for name, each in rows})


def of_unknowns(contents: Contents) -> pd.DataFrame:
    lines = by_element({n: x for n, x in contents.estimates.items() if not x.mean.dims})
    for group, kind in {"rhat": "rhat", "ess": "ess", "fitted": "estimate"}.items():
        for name, value in _columns(contents.groups.get(group, {}), ()).items():
            lines.setdefault(name, {})[kind] = value
    return _by_name(lines)


def over_time(contents: Contents) -> dict[str, dict[str, np.ndarray]]:
    return by_element({name: x for name, x in contents.estimates.items() if x.mean.dims})


def by_element(estimates: dict[str, Estimate]) -> dict[str, dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    names = assign_table_names({name: estimate.mean for name, estimate in estimates.items()})
    for name, estimate in estimates.items():
        for kind, variable in estimate.statistics().items():
            for element, values in variable.elements(names[name]):
                found.setdefault(element, {})[kind] = values
    return found


def _by_name(lines: dict[str, dict[str, np.ndarray]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(lines, orient="index", dtype=float).rename_axis("name")


def _columns(group: Group, dims: tuple[str, ...]) -> dict[str, np.ndarray]:
    return split_elements({name: x for name, x in group.items() if x.dims == dims})
