"""Reasons to give up on keeping a site symbolic, which show only once a whole plan is made."""

import math
from collections.abc import Iterator, Sequence

from smcgpu.compiler.blocks import Cluster
from smcgpu.compiler.dependence import PRODUCTS, linear_operands
from smcgpu.compiler.forms import Form
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.precisions import element_of_each_block, precision_of
from smcgpu.compiler.schedule import Apply, Draw, How, Schedule
from smcgpu.compiler.site import Site, site_of, sites_in

_MOST_TERMS = 768  # in one dense block
_MOST_TERMS_PER_PARTICLE = 40
_MOST_PIECES = 12  # in which a row draws one block
_MOST_READINGS = 64  # of a block, for tempering
_MOST_NUMBERS = 2**26  # in one array of coefficients


def sites_to_draw(attempt: Plan) -> dict[Site, str]:
    """For the first kind of flaw in an attempt, the sites to draw at once instead, and why."""
    eager = attempt.step.schedule.settings.eager
    for flaws in (_unkept_priors, _pointless, _oversized, _mixed_precisions, _untemperable):
        if found := {site: why for site, why in flaws(attempt) if site not in eager}:
            return found
    return {}


def _unkept_priors(attempt: Plan) -> Iterator[tuple[Site, str]]:
    """A conjugate prior that a step draws or replaces is drawn once, before the first row."""
    step = attempt.step.schedule
    lasting = [held.node for held in attempt.layout if isinstance(held, Form)]
    precisions = [form.node for c in attempt.clusters for s in c.sites if (form := precision_of(s))]
    for each in attempt.steps:
        if isinstance(each, Draw) and each.target in (*lasting, *precisions):
            yield each.target, each.reason
    for held, before, after in zip(attempt.layout, step.carried, step.graph.outputs, strict=True):
        if isinstance(held, Form) and before is not after:
            yield held.node, "the state that holds it is replaced"
    for cluster in attempt.clusters:
        for form in filter(None, map(precision_of, cluster.sites if cluster.carried else ())):
            if form.node in sites_in(step.graph):
                yield form.node, "it is new in each row, and scales a Gaussian that is carried"


def _pointless(attempt: Plan) -> Iterator[tuple[Site, str]]:
    """What is drawn without being carried or conditioned is drawn directly, which is faster."""
    draws = [step for step in attempt.steps if isinstance(step, Draw)]
    children = [s for s in attempt.steps if isinstance(s, Apply) and s.how is How.CHILD]
    parents = {held.node for step in children for held in step.held if isinstance(held, Form)}
    for target, _, reason in draws:
        if isinstance(target, Site) and target not in parents:
            yield target, reason
    for cluster in attempt.clusters:
        sites = cluster.site_list()
        reasons = [draw.reason for draw in draws if draw.target in cluster.blocks]
        useful = cluster.carried or any(
            site in attempt.observed or site.infer.delay for site in sites
        )
        if reasons and not useful:
            yield from ((site, reasons[0]) for site in sites)


def _oversized(attempt: Plan) -> Iterator[tuple[Site, str]]:
    draws = [step for step in attempt.step.schedule.steps if isinstance(step, Draw)]
    for cluster in attempt.clusters:
        terms = max(cluster.terms(stage.schedule)[0] for stage in (attempt.start, attempt.step))
        numbers = terms * max(terms * cluster.count, *map(len, cluster.blocks.values()))
        if terms > _MOST_TERMS or numbers > _MOST_NUMBERS:
            why = f"it is in a dense block of {terms} Gaussian terms, which is too large"
        elif any(site.infer.delay for site in cluster.site_list()):
            continue
        elif terms > _MOST_TERMS_PER_PARTICLE and _covariance_varies(attempt, cluster):
            why = f"each particle would need its own covariance of {terms} Gaussian terms"
        elif (pieces := sum(draw.target in cluster.blocks for draw in draws)) > _MOST_PIECES:
            why = f"its Gaussian block would be drawn in {pieces} pieces, each updating the rest"
        else:
            continue
        yield from ((site, why) for site in cluster.site_list())


def _mixed_precisions(attempt: Plan) -> Iterator[tuple[Site, str]]:
    for cluster in attempt.clusters:
        if nodes := [form.node for form in map(precision_of, cluster.sites) if form]:
            index = element_of_each_block(cluster, attempt.steps)
            cluster.precision = None if index is None else (nodes[0], index)
            if index is None:
                yield from (
                    (node, "it does not scale all of a Gaussian block alike") for node in nodes
                )


def _untemperable(attempt: Plan) -> Iterator[tuple[Site, str]]:
    """Tempering must start from draws that no observation has picked, and replays them often."""
    if attempt.purpose is not Purpose.TEMPERING:
        return
    step = attempt.step
    for choice in step.choices:
        if choice.site not in step.summed:
            yield choice.site, "other draws depend on it"
    if step.schedule.drawn_sites() or any(isinstance(each, Draw) for each in attempt.steps):
        for cluster in attempt.clusters:
            sites = cluster.site_list()
            readings = sum(math.prod(site.shape) for site in sites if site in attempt.observed)
            if readings > _MOST_READINGS * cluster.count and not any(s.infer.delay for s in sites):
                yield from (
                    (site, "it has too many readings to integrate out often") for site in sites
                )


def _covariance_varies(attempt: Plan, cluster: Cluster) -> bool:
    """Whether any coefficient or scale in the cluster depends on a draw."""
    start, step = attempt.start.schedule, attempt.step.schedule

    def random_in(schedule: Schedule, sources: Sequence[Variable]) -> set[Variable]:
        latent = [
            variable
            for operation in schedule.graph.operations
            if (site := site_of(operation)) and site not in attempt.observed
            for variable in operation.outputs
        ]
        return schedule.graph.downstream_of([*sources, *latent])

    random = random_in(start, [])
    for _ in step.carried:
        ends = zip(step.carried, start.graph.outputs, step.graph.outputs, strict=True)
        random |= random_in(
            step, [variable for variable, *sources in ends if random.intersection(sources)]
        )
    steps = [each for each in attempt.steps if isinstance(each, Apply)]
    own = [
        s
        for s in steps
        if s.gaussian in cluster.blocks
        or (s.how is How.LINEAR and s.operation.outputs[0] in cluster.blocks)
    ]
    return any(not random.isdisjoint(_coefficients(each)) for each in own)


def _coefficients(step: Apply) -> list[Variable]:
    """The concrete operands of a Gaussian step that do more than shift its result."""
    operation = step.operation
    shifts = (
        [] if operation.name in PRODUCTS else [0] if step.gaussian else linear_operands(operation)
    )
    operands = enumerate(zip(operation.inputs, step.held, strict=True))
    return [variable for i, (variable, held) in operands if held is None and i not in shifts]
