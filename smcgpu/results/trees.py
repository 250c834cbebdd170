"""Results as xarray trees, and their netCDF files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import smcgpu
from smcgpu.files import replacing
from smcgpu.results.groups import ROW, SAMPLES, Contents, Group, flattened, make_unique_name

FORMAT_VERSION = 1
_RESERVED = {"", "."}  # by HDF5, which also keeps the slash for groups


def to_xarray(contents: Contents) -> xr.DataTree:
    groups = contents.groups | {"estimates": flattened(contents.estimates)}
    about = {"format_version": FORMAT_VERSION, "smcgpu_version": smcgpu.__version__}
    nodes = {name: _dataset(group, contents.times) for name, group in groups.items() if group}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=about | contents.figures), **nodes})


def save(tree: xr.DataTree, path: Path) -> None:
    # HDF5 crashes the process when a write fails, as on a full disk, so it writes only to memory.
    buffer = io.BytesIO()
    tree.to_netcdf(buffer, engine="h5netcdf")
    with replacing(path) as draft:
        draft.write_bytes(buffer.getvalue())


def _dataset(group: Group, times: Any) -> xr.Dataset:
    used_names = {dim for variable in group.values() for dim in variable.dims} | {*SAMPLES}
    time = _reserve_name(getattr(times, "name", None) or ROW, used_names - {ROW})
    used_names.add(time)
    # A name that can be stored as it is takes precedence over any that is changed or generated.
    names = {name: name for name in group if "/" not in name and name not in used_names | _RESERVED}
    used_names.update(names)
    variables = {}
    for original_name, (dims, values) in group.items():
        name = names.get(original_name) or _reserve_name(original_name, used_names)
        axes = range(np.ndim(values) - len(dims))
        element_dims = [_reserve_name(f"{name}_dim_{axis}", used_names) for axis in axes]
        variables[name] = ([time if dim == ROW else dim for dim in dims] + element_dims, values)
    dataset = xr.Dataset(variables)
    labels = {dim: np.arange(n) for dim, n in dataset.sizes.items() if dim in (*SAMPLES, time)}
    if times is not None and time in labels:
        labels[time] = _storable(times)
    return dataset.assign_coords(labels)


def _reserve_name(name: Any, used_names: set[str]) -> str:
    """Return a valid netCDF name like `name` that is not in `used_names`, and add it to them."""
    name = make_unique_name(str(name).replace("/", "."), used_names | _RESERVED)
    used_names.add(name)
    return name


def _storable(times: pd.Index) -> np.ndarray:
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if isinstance(times, pd.DatetimeIndex) and times.tz:
        times = times.tz_convert(None)
    values = times.to_numpy()
    return values if values.dtype.kind in "iufMm" else np.array(list(map(str, values)))
