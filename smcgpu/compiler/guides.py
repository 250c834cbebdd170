"""A user's proposal: which sites of the step it stands in for, and its draws for them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from smcgpu.compiler import eager
from smcgpu.compiler.evaluation import Evaluator
from smcgpu.compiler.graph import Graph, Operation
from smcgpu.compiler.site import Role, Site, all_sites, named_values, site_of
from smcgpu.compiler.stages import Stages, is_latent
from smcgpu.errors import ModelError, suggest


def proposed_sites(stages: Stages, observed: Collection[Site]) -> list[Site]:
    if "proposal" not in stages.guides:
        return []
    latent = [site for site in all_sites(stages.step) if is_latent(site) and site not in observed]
    found = []
    for own in all_sites(stages.guides["proposal"]):
        if own.role is Role.FACTOR or own.has_obs or own.is_scaled:
            raise ModelError(f"The proposal has {own}, which weighs. It may only draw.")
        if own.role is not Role.SAMPLE:
            continue
        if not (matches := [site for site in latent if site.name == own.name]):
            advice = suggest(own.name, [site.name for site in latent])
            raise ModelError(f"The proposal has {own}, which is no latent site of step. {advice}")
        for site in matches:
            _check_match(own, site)
        found += matches
    return list(dict.fromkeys(found))


def propose(
    graph: Graph, arguments: Sequence[Any], evaluator: Evaluator
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The value of each name that is proposed, and its log density under the proposal."""
    names = {site.name for site in all_sites(graph) if site.role is Role.SAMPLE}
    values = {name: value for name, value in named_values(graph).items() if name in names}
    graph = dataclasses.replace(graph, outputs=tuple(values.values()))
    log_densities = dict.fromkeys(values, jnp.zeros(()))

    def scored(operation: Operation, *inputs: Any) -> Sequence[Any]:
        results = eager.apply(operation, inputs, evaluator, {}, graph.used)
        if (site := site_of(operation)) and site.family and site.role is Role.SAMPLE:
            parameters, *_, guard = site.operands(list(map(jnp.asarray, inputs)))
            with eager.naming(site):
                density = site.family.log_density(results[0], *parameters).sum()
            log_densities[site.name] += density if guard is None else jnp.where(guard, density, 0.0)
        return results

    return dict(zip(values, graph.evaluate(arguments, scored), strict=True)), log_densities


def _check_match(own: Site, site: Site) -> None:
    assert own.family is not None
    assert site.family is not None
    if own.passes or site.passes:
        raise ModelError(f"The proposal has {own}, but a site inside a loop cannot be proposed.")
    if own.shape != site.shape:
        raise ModelError(f"The proposal has {own} of shape {own.shape}. Expected {site.shape}.")
    # With a point mass, or reals for counts, the ratio of densities would mean nothing.
    kinds = {(family.discrete, family.is_singular) for family in (own.family, site.family)}
    if len(kinds) > 1 or not (
        site.family.scorable and (own.family.scorable or own.family.discrete)
    ):
        raise ModelError(
            f"The proposal has {own} from {own.family.name}, for a site from {site.family.name}. "
            "Both must have densities, and both be real, both discrete, or both have a point mass."
        )
