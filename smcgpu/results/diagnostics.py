"""Find the warnings that a run's diagnostics call for. Each function yields them for one run."""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from smcgpu.errors import CollapseWarning, ConvergenceWarning, describe_row

_MIN_ESS = 4
_MIN_PATH_COUNT = 10
_MIN_DISTINCT_VALUES = 20
_MAX_RHAT, _MIN_CHAIN_ESS = 1.05, 100
_MIN_ACCEPTANCE = 0.06


def emit_warning(warning: Warning) -> None:
    """Attribute `warning` to the first caller outside smcgpu."""
    outside = (
        depth
        for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()))
        if not frame.f_globals.get("__name__", "").startswith("smcgpu.")
    )
    warnings.warn(warning, stacklevel=next(outside, 0) + 1)


def diagnose_ess(ess: np.ndarray, particle_count: int, first_row: int = 0) -> Iterator[Warning]:
    if (collapsed := np.nonzero(ess < min(_MIN_ESS, particle_count / 10))[0]).size:
        row = int(collapsed[0])
        yield CollapseWarning(
            f"The population collapsed {describe_row(first_row + row)}, to an effective "
            f"{ess[row]:.1f} of {particle_count} particles ({collapsed.size} such rows in all), so "
            "the results are unreliable. Look for an outlier there; use more particles, or wider "
            "or heavier-tailed noise."
        )


def diagnose_paths(
    distinct: np.ndarray, particle_count: int, draw_count: int, is_marginalised: bool
) -> Iterator[Warning]:
    minimum = min(_MIN_PATH_COUNT, particle_count / 10, draw_count / 4)
    if (rows := np.flatnonzero(distinct < minimum)).size:
        yield CollapseWarning(
            f"The paths rest on only a few distinct particles in {rows.size} rows, up to row "
            f"{rows[-1]}, and on {distinct.min():.1f} at worst, so they are unreliable there. Use "
            "more particles, or filter with lag=."
            + " With delay=False, backward simulation may be possible."
            * is_marginalised
        )


def diagnose_unknowns(
    draws: Mapping[str, np.ndarray], lineage_count: float, particle_count: int
) -> Iterator[Warning]:
    if lineage_count < min(_MIN_ESS, particle_count / 10):
        yield CollapseWarning(
            f"The first half of the rows rests on an effective {lineage_count:.1f} distinct paths, "
            "and the unknown parameters are moved given those, so their draws are unreliable. "
            "Use more particles."
        )
    for name, values in draws.items():
        if values.dtype.kind != "f" or not values.size:
            continue
        first_element = values.reshape(particle_count, -1)[:, 0]
        copies = np.unique(first_element, return_counts=True, equal_nan=False)[1]
        distinct = particle_count**2 / np.square(copies, dtype=float).sum()
        if distinct < min(_MIN_DISTINCT_VALUES, particle_count / 10):
            yield CollapseWarning(
                f"The unknown {name!r} collapsed to an effective {distinct:.1f} distinct "
                "values, so the results are unreliable. Use more particles, or give it a "
                "value in params."
            )


def diagnose_tempering(ess: float, particle_count: int) -> Iterator[Warning]:
    if ess < min(_MIN_DISTINCT_VALUES, particle_count / 10):
        yield CollapseWarning(
            f"The population collapsed to an effective {ess:.1f} of {particle_count} particles, so "
            "the results are unreliable. Either few draws from the prior are possible, or the "
            "moves hardly mix. Use more particles."
        )


def diagnose_faults(fault_count: int) -> Iterator[Warning]:
    if fault_count:
        yield ConvergenceWarning(
            f"{fault_count} proposals were rejected because the filter met a fault, such as an "
            "invalid parameter or a full capacity, so the posterior leaves their values out. "
            "Narrow the prior, or call filter at extreme values to see the fault."
        )


def diagnose_chains(
    rhat: Mapping[str, np.ndarray], ess: Mapping[str, np.ndarray], acceptance: float
) -> Iterator[Warning]:
    unmixed = [
        f"{name!r} has R-hat {np.max(rhat[name]):.2f} and {np.min(ess[name]):.0f} effective draws"
        for name in rhat
        if not (np.all(rhat[name] < _MAX_RHAT) and np.all(ess[name] > _MIN_CHAIN_ESS))
    ]
    if unmixed:
        yield ConvergenceWarning(
            f"The chains have not mixed: {'; '.join(unmixed)}, where under {_MAX_RHAT} and over "
            f"{_MIN_CHAIN_ESS} are needed. {acceptance:.0%} of proposals were "
            "accepted. Run longer, or if that is under 10%, use more particles."
        )


def diagnose_acceptance(last_acceptance: float) -> Iterator[Warning]:
    if last_acceptance < _MIN_ACCEPTANCE:
        yield ConvergenceWarning(
            f"Only {last_acceptance:.1%} of the last moves were accepted, so the draws hold few "
            "distinct values. Raise particles or max_particles."
        )
