"""Read off a plan what becomes of each site, and why."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.plan import Plan, Stage
from smcgpu.compiler.schedule import Apply, Draw, How, Schedule
from smcgpu.compiler.site import Role, Site, site_of, sites_in, weighs
from smcgpu.errors import ModelError

OBSERVED = "observed"
MARGINALISED = "marginalised"
PARTLY = "partly marginalised"
SAMPLED = "sampled"


class Fate(NamedTuple):
    status: str
    reason: str = ""  # for a draw, what forced it
    random: bool = False  # whether the particles differ because of it


_FILLED_IN = Fate(OBSERVED, "drawn where missing, since its value is read", random=True)


@cache_per_program
def fates(plan: Plan) -> dict[Site, Fate]:
    drawn = _GaussianDraws(plan)
    found = {}
    for stage in (plan.start, plan.step):
        for step in stage.schedule.steps:
            if isinstance(step, Apply) and (site := site_of(step.operation)):
                if site.role in (Role.SAMPLE, Role.KEY):
                    found[site] = _fate(plan, stage, step, site, drawn)
                found |= _inside(plan, site)
    return {site: found[site] for site in plan.stages.sites if site in found}


def draws_unknowns(plan: Plan) -> bool:
    """Whether any site of `prior` is drawn that a move could change."""
    return any(
        fate.random and site.family and site.family.support
        for site, fate in fates(plan).items()
        if plan.stages.labels[site].startswith("prior/")
    )


def by_name(plan: Plan) -> dict[str, Fate]:
    """The parts of a name as one. A name that a later function shares is given as "init/x"."""
    parts = collections.defaultdict(list)
    for site, fate in fates(plan).items():
        parts[plan.stages.labels[site].partition("/")[0], site.name].append(fate)
    last = {name: function for function, name in parts}
    named = {}
    for (function, name), each in parts.items():
        fate = max(each, key=lambda fate: (fate.random, bool(fate.reason)))
        fate = fate if len({part.status for part in each}) == 1 else fate._replace(status=PARTLY)
        named[name if last[name] == function else f"{function}/{name}"] = fate
    return named


def check_demands(plan: Plan) -> None:
    """Refuse a plan that draws a site marked `infer={"delay": True}`."""
    if plan.step.schedule.settings.delay and any(site.infer.delay for site in plan.stages.sites):
        for site, fate in fates(plan).items():
            if site.infer.delay and fate.status in (PARTLY, SAMPLED):
                raise ModelError(f"{site} demands delay=True, but has to be drawn: {fate.reason}.")


def _inside(plan: Plan, outer: Site) -> dict[Site, Fate]:
    found = {}
    if outer.loop:
        body = outer.loop.body
        carried = dataclasses.replace(body, outputs=body.outputs[: outer.loop.carried])
        for site, value in sites_in(body).items():
            if plan.observed.get(site) and value in carried.pruned(weighs).used:
                found[site] = _FILLED_IN
            elif site in plan.observed:
                found[site] = Fate(OBSERVED)
            elif site.role in (Role.SAMPLE, Role.KEY):
                found[site] = Fate(SAMPLED, f"it is inside the {outer.name} at {outer.line}", True)
            found |= _inside(plan, site)
    return found


def _fate(plan: Plan, stage: Stage, step: Apply, site: Site, drawn: "_GaussianDraws") -> Fate:
    settings = stage.schedule.settings
    read = step.operation.outputs[0] in stage.schedule.graph.used
    if site in plan.observed:
        if plan.observed[site] and read and (step.how is not How.GAUSSIAN or site in drawn.reasons):
            return _FILLED_IN
        return Fate(OBSERVED)
    if site in plan.proposed:
        return Fate(SAMPLED, "the proposal draws it", True)
    if (
        site in stage.summed
        or step.how is How.UNUSED
        or (settings.delay and not read and site not in settings.given)
    ):
        return Fate(MARGINALISED)
    if constraint := settings.constraints.get(site):
        if settings.given[site] or constraint.partner:
            return Fate(
                SAMPLED,
                f"it is fixed by {constraint.total_site}, given the rest",
                settings.given[site],
            )
        return Fate(MARGINALISED)
    if site in settings.given:
        return Fate(SAMPLED, "enumerated, then drawn, since what is carried depends on it", True)
    if step.how is How.GAUSSIAN:
        if site not in drawn.reasons:
            return Fate(MARGINALISED)
        return Fate(
            SAMPLED if np.all(drawn.whole.get(site, False)) else PARTLY, drawn.reasons[site], True
        )
    if step.how is How.NODE:
        reasons = [
            s.reason for s in stage.schedule.steps if isinstance(s, Draw) and s.target is site
        ]
        return Fate(SAMPLED, reasons[0], True) if reasons else Fate(MARGINALISED)
    name = site.family.name if site.family else "a key"
    default = f"{name} has no closed form here" if settings.delay else "delay=False"
    return Fate(SAMPLED, settings.eager.get(site, default), True)


class _GaussianDraws:
    """Traces each Gaussian draw back to the sites that it fixes, wholly or only in combination."""

    def __init__(self, plan: Plan) -> None:
        self.schedules = (plan.start.schedule, plan.step.schedule)
        self.whole: dict[Site, np.ndarray] = {}
        self.reasons: dict[Site, str] = {}
        self._seen: dict[tuple[Variable, bool], np.ndarray | bool] = collections.defaultdict(bool)
        for schedule in self.schedules:
            for step in schedule.steps:
                if (
                    isinstance(step, Draw)
                    and isinstance(step.target, Variable)
                    and step.mask is not None
                ):
                    pending = [(schedule, step.target, step.mask, True)]
                    while pending:
                        pending += self._trace(*pending.pop(), step.reason)

    def _trace(
        self, schedule: Schedule, variable: Variable, mask: np.ndarray, whole: bool, reason: str
    ) -> list[tuple[Schedule, Variable, np.ndarray, bool]]:
        if not (mask := mask & ~np.asarray(self._seen[variable, whole])).any():
            return []
        self._seen[variable, whole] |= mask
        record = schedule.affine.records[variable]
        if record.site is not None:
            self.reasons.setdefault(record.site, reason)
            self.whole[record.site] = (mask & whole) | self.whole.get(record.site, False)
            return []
        if variable not in schedule.carried:
            return [
                (schedule, parent, pattern.T @ mask, False) for parent, pattern in record.parents
            ]
        earlier = []
        for source in self.schedules:
            output = source.graph.outputs[schedule.carried.index(variable)]
            if (live := source.affine.live(output)) is not None:
                earlier += [
                    (source, *origin, whole)
                    for origin in source.affine.origins(output, mask & live)
                ]
        return earlier
