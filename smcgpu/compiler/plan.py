"""The decisions about a model that hold for a whole run."""

import dataclasses
import enum
import functools
import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from smcgpu.compiler.blocks import Cluster
from smcgpu.compiler.choices import Choice, Table
from smcgpu.compiler.forms import Form
from smcgpu.compiler.guides import proposed_sites
from smcgpu.compiler.schedule import Apply, Draw, Held, Schedule
from smcgpu.compiler.site import Site
from smcgpu.compiler.stages import Stages


class Stage(NamedTuple):
    schedule: Schedule
    choices: list[Choice]
    summed: frozenset[Site]  # the choices that nothing carried depends on, but for the table


class Purpose(enum.Enum):
    PLAIN = "to run forward"
    MOVES = "to be replayed from a tape"
    TEMPERING = "to be replayed, with the weights kept apart from the draws' own densities"


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    stages: Stages
    purpose: Purpose
    observed: Mapping[Site, bool]  # whether each may have gaps
    bounds: Mapping[Site, int]  # of observed totals of counts
    start: Stage
    step: Stage
    layout: list[Held]  # how each carried array is held, unless it is in `table`
    table: Table
    clusters: list[Cluster]

    @property
    def steps(self) -> list[Apply | Draw]:
        return [*self.start.schedule.steps, *self.step.schedule.steps]

    @property
    def proposed(self) -> list[Site]:
        return proposed_sites(self.stages, self.observed)

    @property
    def branches(self) -> int:
        """How many times a row is weighed."""
        return self.table.size * math.prod(choice.size for choice in self.step.choices)

    @functools.cached_property
    def outline(self) -> tuple[str, ...]:
        """How each carried array is held. Plans that agree in this can share particles."""

        def described(number: int, held: Held) -> str:
            if isinstance(held, np.ndarray):
                blocks = next(c.blocks[number] for c in self.clusters if number in c.carried)
                pattern = np.where(held, blocks, -1).astype("<i4").tobytes()
                return f"Gaussian {zlib.crc32(pattern):08x}"
            if number in self.table.sizes:
                return f"one of {self.table.sizes[number]} values"
            return "drawn" if held is None else f"marginalised {self.stages.labels[held.node]}"

        pairs = enumerate(zip(self.layout, self.stages.step.outputs, strict=True))
        return tuple(f"{described(n, held)} of shape {v.shape}" for n, (held, v) in pairs)

    @functools.cached_property
    def nodes(self) -> list[Site]:
        """The conjugate priors that last for the whole run."""
        precisions = [c.precision[0] for c in self.clusters if c.carried and c.precision]
        forms = [held.node for held in self.layout if isinstance(held, Form)]
        return list(dict.fromkeys([*forms, *precisions]))
