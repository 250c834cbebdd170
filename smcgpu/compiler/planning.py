"""Plan a whole model: schedule its start and its step until the two agree on what is carried.

An attempt may find that something cannot be kept symbolic after all, or gains nothing by it. It is
then marked to be drawn at once, with the reason, and planning starts again.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smcgpu.compiler.blocks import find_clusters
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.choices import Choice, Table, find_choices, find_table
from smcgpu.compiler.constraints import find_affine_gaussians, find_constraints
from smcgpu.compiler.dependence import Dependence
from smcgpu.compiler.families import delta
from smcgpu.compiler.flaws import sites_to_draw
from smcgpu.compiler.forms import Form
from smcgpu.compiler.graph import Graph, Variable
from smcgpu.compiler.guides import proposed_sites
from smcgpu.compiler.plan import Plan, Purpose, Stage
from smcgpu.compiler.schedule import Apply, Draw, Held, How, Schedule, Settings
from smcgpu.compiler.site import Role, Site, sites_in, weighs
from smcgpu.compiler.stages import Stages

_MOST_ROUNDS = 24  # of stepping, in search of a layout that repeats


class Observed(NamedTuple):
    """What the plan needs to know of a site's data."""

    site: Site
    gaps: bool
    bound: int | None = None  # for a total of counts, no less than any value


@cache_per_program
def plan(stages: Stages, observed: tuple[Observed, ...], delay: bool, purpose: Purpose) -> Plan:
    planner = _Planner(stages, observed, delay, purpose)
    while True:
        attempt = planner.attempt()
        if not planner.learn_from(attempt):
            return attempt


def simulation_plan(stages: Stages) -> Plan:
    """Every site is drawn, but for those with `obs=`."""
    return plan(stages.unguided, (), False, Purpose.PLAIN)


def replanned(old: Plan, purpose: Purpose, gaps: bool = True) -> Plan:
    """For another purpose. Without `gaps`, no observed value is missing."""
    facts = [
        Observed(site, some and gaps, old.bounds.get(site)) for site, some in old.observed.items()
    ]
    return plan(old.stages, tuple(facts), old.step.schedule.settings.delay, purpose)


class _Planner:
    def __init__(
        self, stages: Stages, observed: Sequence[Observed], delay: bool, purpose: Purpose
    ) -> None:
        self.stages, self.delay, self.purpose = stages, delay, purpose
        self.first = len(stages.start.inputs)
        own = {s: s.role is Role.SAMPLE and s.obs_gaps for s in stages.sites if s.has_obs}
        self.observed = own | {each.site: each.gaps for each in observed}
        self.bounds = {e.site: e.bound for e in observed if e.bound is not None and not e.gaps}
        self.proposed = dict.fromkeys(proposed_sites(stages, self.observed), False)
        sites = [*sites_in(stages.start), *sites_in(stages.step)]
        self.latent = [
            s for s in sites if s.role is Role.SAMPLE and s not in self.observed | self.proposed
        ]
        self.eager = {s: 'infer={"delay": False}' for s in self.latent if s.infer.delay is False}
        self.untabled: set[int] = set()
        # Deterministic sites are output, which must not change the plan.
        self.start, self.step = (
            Dependence(graph.pruned(weighs), trivial=not delay)
            for graph in (stages.start, stages.step)
        )

    def attempt(self) -> Plan:
        free = {site for site in self.latent if self.delay and site not in self.eager}
        table = find_table(self.start.graph, self.step.graph, self.first, free, self.untabled)
        opening, start_choices = self._settings(self.start.graph, free, table.at_start)
        settings, step_choices = self._settings(self.step.graph, free, table.at_step)

        start = Schedule(self.start, opening)
        layout, step = self._steady([start.held(v) for v in start.graph.outputs], settings)
        for schedule in (start, step):
            _close(schedule, layout)
        clusters = find_clusters(start, step, layout)
        first = self._stage(start, start_choices, table)
        later = self._stage(step, step_choices, table)
        return Plan(
            self.stages,
            self.purpose,
            self.observed,
            self.bounds,
            first,
            later,
            layout,
            table,
            clusters,
        )

    def learn_from(self, attempt: Plan) -> bool:
        """Take note of the first kind of flaw in an attempt. False if it has none."""
        if attempt.table.sizes and not _table_is_closed(attempt):
            self.untabled.update(attempt.table.sizes)
            return True
        found = sites_to_draw(attempt)
        self.eager |= found
        return bool(found)

    def _settings(
        self, graph: Graph, free: set[Site], tabled: Mapping[int, object]
    ) -> tuple[Settings, list[Choice]]:
        sources = [source for source in tabled.values() if isinstance(source, Site)]
        solvable = {site for site in free if not site.infer.enumerate and site not in sources}
        gaussians: set[Variable] = set()
        if any(site.family is delta.REAL for site in self.observed):
            start, step = self.start.graph, self.step.graph
            carried = step.inputs[self.first : self.first + len(step.outputs)]
            gaussians = find_affine_gaussians(start, step, carried, free)
        constraints = find_constraints(graph, self.observed, solvable, gaussians)
        choices = find_choices(graph, self.observed, free, sources, constraints, self.bounds)
        given = self.observed | self.proposed | {choice.site: False for choice in choices}
        given |= {site: self.observed[each.total_site] for site, each in constraints.items()}
        return Settings(given, dict(self.eager), constraints, self.delay), choices

    def _steady(self, layout: list[Held], settings: Settings) -> tuple[list[Held], Schedule]:
        """Step until the layout repeats, and take the union over the cycle."""
        seen: dict[bytes, tuple[list[Held], Schedule]] = {}
        while (key := _fingerprint(layout)) not in seen:
            if len(seen) == _MOST_ROUNDS:  # a long delay line: take all that still changes as full
                pairs = zip(layout, list(seen.values())[-1][0], strict=True)
                layout = [np.ones_like(a) if _differ(a, b) else a for a, b in pairs]
                return layout, Schedule(self.step, settings, self.first, layout)
            schedule = Schedule(self.step, settings, self.first, layout)
            seen[key] = (layout, schedule)
            following = [schedule.held(variable) for variable in schedule.graph.outputs]
            layout = [
                before if isinstance(before, Form) else None if isinstance(after, Form) else after
                for before, after in zip(layout, following, strict=True)
            ]
        # If no row draws a Gaussian, room for the early rows as well keeps the plan exact.
        drawless = not any(isinstance(s, Draw) for _, each in seen.values() for s in each.steps)
        cycle = list(seen.values())[0 if drawless else list(seen).index(key) :]
        by_array = zip(*(each for each, _ in cycle), strict=True)
        layout = [functools.reduce(_union, each) for each in by_array]
        known = seen.get(_fingerprint(layout))
        return known or (layout, Schedule(self.step, settings, self.first, layout))

    def _stage(self, schedule: Schedule, choices: list[Choice], table: Table) -> Stage:
        values = sites_in(schedule.graph)
        summed = [
            c.site for c in choices if not _escapes(schedule, table, [values[c.site]], self.purpose)
        ]
        return Stage(schedule, choices, frozenset(summed))


def _fingerprint(layout: Sequence[Held]) -> bytes:
    return b"/".join(held.tobytes() if isinstance(held, np.ndarray) else b"" for held in layout)


def _differ(now: Held, before: Held) -> bool:
    return isinstance(now, np.ndarray) and _fingerprint([now]) != _fingerprint([before])


def _union(one: Held, other: Held) -> Held:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one | other
    return other if one is None else one


def _close(schedule: Schedule, layout: Sequence[Held]) -> None:
    """Draw what the layout has no room for. A concrete element fits, with no variance."""
    for variable, room in zip(schedule.graph.outputs, layout, strict=True):
        held = schedule.held(variable)
        if isinstance(held, np.ndarray):
            extra = held & ~room if isinstance(room, np.ndarray) else held
            schedule.force(variable, extra, "it is concrete in the state from the first row on")
        elif held is not None and not isinstance(room, Form):
            reason = "it is new in each row, and kept in the state"
            schedule.force(variable, np.ones(variable.size, bool), reason)


def _escapes(
    schedule: Schedule, table: Table, sources: Sequence[Variable], purpose: Purpose
) -> bool:
    """Whether anything carried or taped, other than the table, may depend on these variables."""
    reached = schedule.graph.downstream_of(sources)
    taped = [] if purpose is Purpose.PLAIN else schedule.drawn_sites()
    if any(not reached.isdisjoint(step.operation.inputs) for step in taped):
        return True
    if any(
        v in reached for number, v in enumerate(schedule.graph.outputs) if number not in table.sizes
    ):
        return True
    beliefs = [
        v
        for s in schedule.steps
        if isinstance(s, Apply) and s.how in (How.GAUSSIAN, How.CHILD)
        for v in s.operation.outputs
    ]
    drawn = [s.target for s in schedule.steps if isinstance(s, Draw)]
    # A belief that they inform reaches the state if it is carried, or if anything is drawn from it.
    lasting = any(schedule.held(variable) is not None for variable in schedule.graph.outputs)
    lasting = lasting or any(step.how is How.CHILD for step in taped)
    return (lasting or bool(drawn)) and not reached.isdisjoint([*beliefs, *drawn])


def _table_is_closed(attempt: Plan) -> bool:
    table, step = attempt.table, attempt.step.schedule
    for stage, sources in ((attempt.start, table.at_start), (attempt.step, table.at_step)):
        if not stage.summed.issuperset(s for s in sources.values() if isinstance(s, Site)):
            return False
    return not _escapes(
        step, table, [step.carried[number] for number in table.sizes], attempt.purpose
    )
