"""How a run ended, and the error that says so."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from smcgpu.errors import NO_ROW, InferenceError, Status, describe_row
from smcgpu.results.diagnostics import emit_warning
from smcgpu.results.metadata import Metadata


class SiteLabel(NamedTuple):
    name: str
    line: str
    requirement: str
    location: str = ""  # for a precision check that has no site


_FLOAT64_ADVICE = (
    "A plain call switches to float64 and int64 by itself; under jit, vmap or grad, set "
    'jax.config.update("jax_enable_x64", True) or JAX_ENABLE_X64=1.'
)
_CAUSES = {
    Status.NO_SURVIVORS: "no particle survives: the value is impossible for every one. Check the "
    "data against the site's support; if it is only unlikely, use more particles or more noise.",
    Status.INVALID_PARAMETER: "a parameter is invalid. {requirement}.",
    Status.INVALID_WEIGHT: "the log weight of some particles is NaN or plus infinity.",
    Status.COUNT_OVERFLOW: f"an integer is too large for its type. {_FLOAT64_ADVICE}",
    Status.PRECISION_LOST: "rounding errors are too large relative to the noise. Subtract a "
    f"baseline from large values, or reduce a very large initial sd. {_FLOAT64_ADVICE}",
    Status.NEGATIVE_EXPONENT: "an integer is raised to a negative integer power, which has no "
    "integer result. Make the base a float, as in 2.0 ** k.",
    Status.PARTLY_MISSING: "a vector is partly missing, and its family has no marginal for the "
    "rest. Mark the whole vector as missing.",
    Status.OVER_CAPACITY: "an enumerated count may exceed its bound. Raise the bound, as in "
    'infer={{"max": 1000}}, or have the count drawn with infer={{"delay": False}}.',
    Status.NO_ROOM: "there is no room for another item. {requirement}.",
    Status.RUNAWAY_LOOP: "the loop did not end. {requirement}.",
    Status.STALLED: "the algorithm makes no progress. In infer, narrow the prior or use more "
    "particles. In fit, a parameter stayed at its starting value: call fit without jit, which "
    "restarts the search or names the cause.",
    Status.PATHS_OVERFLOW: "the surviving paths outgrew their store, which cannot grow under jit. "
    "Raise capacity.",
    Status.INFINITE_DATA: "the observed value is infinite. Use NaN for a missing one.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Outcome(Metadata):
    """The fields that every result has.

    Attributes:
        status: A `Status`, as an integer; 0 for success.
        failed_row: After a failure, its row, or -1 for `prior` and `init`.
        failed_site: After a failure, its site's place in `site_labels`.
    """

    status: Array
    failed_row: Array
    failed_site: Array
    site_labels: tuple[SiteLabel, ...] = dataclasses.field(metadata={"static": True})

    def check(self) -> Self:
        """Raise `InferenceError` if the run failed, warn if it is unreliable, and return self.

        A plain call does this itself. Call it on a result that comes out of `jit` or `vmap`. Of a
        batch, it reports the first run that has an error, or else the first that has warnings.
        """
        self.raise_on_failure()
        for run in itertools.product(*map(range, self.status.shape)):
            if warnings := list(self._diagnose(run)):
                prefix = f"{_describe_run(run)}: " if run else ""
                for warning in warnings:
                    emit_warning(type(warning)(f"{prefix}{warning}"))
                break
        return self

    def raise_on_failure(self) -> Self:
        """Like `check`, without the warnings."""
        if not np.asarray(self.status).any():
            return self
        statuses, rows, sites = jax.device_get((self.status, self.failed_row, self.failed_site))
        run = tuple(np.argwhere(statuses)[0].tolist())
        row, status = int(rows[run]), Status(statuses[run])
        has_site = status not in (Status.STALLED, Status.PATHS_OVERFLOW)
        site = self.site_labels[sites[run]] if has_site else SiteLabel("", "", "")
        location = f"site {site.name!r}" if site.name else site.location
        parts = [describe_row(row)] * (row != NO_ROW)
        parts += [f"at {location}" + f" ({site.line})" * bool(site.line)] * bool(location)
        cause = _CAUSES[status].format(requirement=site.requirement)
        message = f"{_describe_run(run)} failed {', '.join(parts)}".rstrip() + f": {cause}"
        raise InferenceError(message, row, site.name, self, status, location)

    def _diagnose(self, run: tuple[int, ...]) -> Iterable[Warning]:
        """Return the warnings for one run. `run` indexes the batch, and is () without one."""
        return ()


def _describe_run(run: tuple[int, ...]) -> str:
    return f"Run {', '.join(map(str, run))} of the batch" if run else "The run"
