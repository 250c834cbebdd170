"""From the loop's record of a failure to a result's status."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.stages import Stages
from smcgpu.errors import Status
from smcgpu.inference.population import Failure
from smcgpu.results.diagnostics import emit_warning
from smcgpu.results.outcome import SiteLabel


def outcome_fields(stages: Stages, failure: Failure) -> dict[str, Any]:
    status, site = verdict.decode(failure.verdict)
    labels = tuple(
        SiteLabel(
            s.name, s.line, f"{s.family.name} needs {s.family.requires}" if s.family else s.advice
        )
        for s in stages.sites
    )
    return {"status": status, "failed_row": failure.row, "failed_site": site, "site_labels": labels}


def log_evidence(status: Array, estimate: Array) -> Array:
    """The estimate, or after a failure minus infinity for no survivors and NaN for the rest."""
    failed = jnp.where(status == Status.NO_SURVIVORS, -jnp.inf, jnp.nan)
    return jnp.where(status == Status.OK, estimate, failed)


def warn(message: str, kind: type[Warning]) -> None:
    emit_warning(kind(message))
