"""Data checked against its sites, and what the plan needs to know of it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.evaluation import Observation
from smcgpu.compiler.families.delta import DELTAS
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.graph import Graph
from smcgpu.compiler.planning import Observed
from smcgpu.compiler.site import Role, Site, all_sites, sites_in
from smcgpu.errors import ModelError, describe_row, suggest
from smcgpu.inference import arrays
from smcgpu.inference.precision import get_attempt
from smcgpu.kernels.numerics import count_type, real_type

_MOST_ENUMERATED = 4096  # for a count whose bound comes from the data
_SMALL = 2**23  # whole numbers below this are exact as reals
_TINY = 1e-12  # reals above this are well inside the range of float32
_BOUND_STEP = 64  # bounds are rounded up, so that similar data shares a program


def read_data(
    graph: Graph, data: Mapping[str, Any], missing: Collection[str] | None
) -> tuple[dict[str, Observation], list[Observed]]:
    """`missing` are the sites that may have gaps in any case; with None, traced data has none."""
    observations, facts = {}, []
    for name in sorted(data, key=str):
        sites, series = _sites_for(name, graph), data[name]
        found = [_observation(graph, site, series, missing) for site in _one_of_each_kind(sites)]
        observations[name] = shared = found[-1]  # each is checked, and all come out alike
        for site in sites:
            bound = (
                _bound(series) if site.family in DELTAS and isinstance(series, np.ndarray) else None
            )
            facts.append(Observed(site, shared.present is not None, bound))
    return observations, facts


def shape_of_data(graph: Graph, name: str) -> tuple[Any, ...]:
    """Of one row of a site."""
    return _shape(_sites_for(name, graph)[0])


def _shape(site: Site) -> tuple[Any, ...]:
    return (*(each.length for each in site.passes), *site.shape)


def _one_of_each_kind(sites: list[Site]) -> Iterable[Site]:
    return {(site.family, site.shape, len(site.passes)): site for site in sites}.values()


def _bound(totals: np.ndarray) -> int | None:
    largest = int(np.fmax.reduce(abs(totals.ravel().astype(float)), initial=0))
    # Enumeration takes two branches more: one for zero, and one to see an overflow.
    return (
        (largest + 1) // _BOUND_STEP * _BOUND_STEP + _BOUND_STEP - 2
        if largest < _MOST_ENUMERATED
        else None
    )


@cache_per_program
def _sites_for(name: str, graph: Graph) -> list[Site]:
    everything = [site for site in all_sites(graph) if site.role is not Role.WHOLE]
    if not (sites := [site for site in everything if site.name == name]):
        choices = dict.fromkeys(site.name for site in everything if site.role is Role.SAMPLE)
        raise ModelError(f"data has {name!r}, which is no site of step. {suggest(name, choices)}")
    for site in sites:
        if site.role is not Role.SAMPLE:
            raise ModelError(
                f"data has {name!r}, but {site} is a {site.role.value} site, not a sample."
            )
        if site.has_obs:
            raise ModelError(f"data has {name!r}, but {site} already has obs=. Give only one.")
        if any(each.length is None for each in site.passes):
            raise ModelError(
                f"data has {name!r}, but {site} is inside a while loop, so it has no one shape. "
                "Pass its values in inputs, and observe them with obs=."
            )
    return sites


def _observation(
    graph: Graph, site: Site, series: Any, missing: Collection[str] | None
) -> Observation:
    label, family = f"data[{site.name!r}]", site.family
    assert family is not None
    if series.shape[1:] != (shape := _shape(site)):
        raise ModelError(
            f"{label} has shape {series.shape}, but {site} has shape {shape}. "
            f"Expected {(len(series), *shape)}."
        )
    if not isinstance(series, np.ndarray):
        return Observation(series, None) if missing is None else Observation.of(series)

    if series.dtype == np.float32:
        get_attempt().float32_data[site.name] = series

    # Allowing gaps costs a draw if the value is read, and closed forms for some families.
    read = site.is_part or sites_in(graph)[site] in graph.used
    costly = family.complete is not None or family in DELTAS or read
    gaps = site.name in (missing or ()) or not costly
    # A stream's usual row, with no checks due.
    if series.size == 1 and (_TINY < abs(series.item()) < _SMALL or series.item() == 0):
        return Observation(series.astype(real_type()), series == series if gaps else None)  # type: ignore[arg-type]
    value, present = _checked(label, family, series)
    return Observation(value, present if gaps or not present.all() else None)


def _checked(label: str, family: Family, series: np.ndarray) -> tuple[Any, Any]:
    """The values in their working type, and which are present."""
    if not family.allows_infinite_data:
        arrays.check_finite(label, series)
    present = series == series
    if family.event_rank and family.complete is None:
        events = present.reshape(*present.shape[: -family.event_rank], -1)
        if len(partial := np.argwhere(events.any(-1) & ~events.all(-1))):
            raise ModelError(
                f"{label} is partly missing {describe_row(int(partial[0, 0]))}, but {family.name} "
                "has no marginal for the rest. Mark the whole vector as missing."
            )
    filled: Any = np.where(present, series, 0)
    # Counts travel as reals, so that gaps do not change their type, until reals would round them.
    huge = family.discrete and abs(filled).max(initial=0) >= 2 ** np.finfo(real_type()).nmant
    if huge and arrays.fits_count(filled) and (filled == np.floor(filled)).all():
        return filled.astype(count_type()), present
    return arrays.narrow_series(label, series.astype(float, copy=False)), present
