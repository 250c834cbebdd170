"""The population loop alone, for methods that want only its evidence and its last particles."""

from typing import Any

from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Program, blueprint
from smcgpu.inference.population import Loop, Population, Scheme
from smcgpu.inference.sweeps import Sweep
from smcgpu.kernels.random import Counter


class Weighing(Sweep):
    label = "weigh"

    def __init__(
        self, settings: tuple[Plan, int, Scheme], counter: Counter, given: Given, rows: Row
    ) -> None:
        plan, size, scheme = settings
        self.counter, self.items, self.numbers = counter, rows, rows.number
        program = Program(blueprint(ParticleModel(plan), given, rows), size, given)
        self.loop = Loop(program, counter, rows, scheme)
        self.light = self.loop.is_light

    def begin(self) -> Population:
        return self.loop.start()

    def advance(self, now: Population, row: Row, counter: Counter) -> tuple[Population, Any]:
        return self.loop.advance(now, counter, row).population, None

    def finish(self, last: Population, outputs: Any) -> Any:
        return last
