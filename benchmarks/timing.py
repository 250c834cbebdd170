"""Time several engines on one job, and check that they agree."""

import contextlib
import importlib.util
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_ROUNDS = 3
_SECONDS_A_ROUND = 0.1
_MAX_SECONDS = 1.5  # an engine that has been timed for this long skips the remaining rounds


class Way(NamedTuple):
    """One way to do a job: `function(keys, *arguments)` gives log evidences or a result."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    jitted: bool = True
    on_device: bool = True  # false for a library that XLA knows nothing of
    device: Any = None  # in place of JAX's default device


class Timing(NamedTuple):
    seconds: float  # of the fastest warm run
    compile_seconds: float  # what the first call took beyond that
    peak_bytes: int | None  # XLA's temporary and output buffers
    evidences: list[float]


class Line(NamedTuple):
    """One engine on one job, as it is printed and saved."""

    job: str
    engine: str
    cost: float
    unit: str
    ratio: float | None  # the best rival's cost over this one's
    target: float | None
    compile_seconds: float
    bytes_per_particle: float | None
    log_evidence: float
    agrees: bool

    def beside(self, figure: float, unit: str, **changes: Any) -> "Line":
        """Another figure for the same run, which is compared with no rival's."""
        blank = {"ratio": None, "target": None, "compile_seconds": 0, "bytes_per_particle": None}
        return self._replace(cost=figure, unit=unit, **blank | changes)


class Race(NamedTuple):
    """How every engine of a benchmark is run."""

    compiler_options: dict[str, Any] | None
    lock: Any = None  # a `PhaseLock`, if other processes share the machine

    def run(
        self,
        engines: Mapping[str, Sequence[Way]],
        filters: int = 1,
        runs: int = 1,
        first_runs: int = 1,
    ) -> dict[str, Timing]:
        """Each engine's fastest way, run `runs` times at least, and the first's `first_runs`."""
        if self.lock:
            self.lock.begin_compilation()
        entrants = {
            name: [_Entrant(way, filters, seed, self) for way in ways]
            for seed, (name, ways) in enumerate(engines.items())
        }
        with self.lock.run_exclusively() if self.lock else contextlib.nullcontext():
            for _ in range(_ROUNDS):  # in turns, so that a busy moment does not fall on one engine
                for ways in entrants.values():
                    for way in ways:
                        way.time_a_round()
        best = {
            name: min(ways, key=lambda way: min(way.seconds)) for name, ways in entrants.items()
        }
        for index, entrant in enumerate(best.values()):
            while entrant.runs < max(runs, 0 if index else first_runs):
                if self.lock:
                    self.lock.begin_compilation()  # these runs are not timed, and may overlap
                entrant.run()
        return {name: entrant.timing() for name, entrant in best.items()}


def lines(
    job: str,
    timings: Mapping[str, Timing],
    cost: Callable[[Timing], float],
    unit: str,
    targets: Mapping[str, float | None],
    particles: int,
) -> list[Line]:
    """Engines in `targets` are ours, and the rest rivals. All must agree with the first."""
    rivals = [cost(timing) for name, timing in timings.items() if name not in targets]
    reference = next(iter(timings.values())).evidences
    return [
        Line(
            job,
            name,
            cost(timing),
            unit,
            min(rivals) / cost(timing) if rivals and 0 < cost(timing) < math.inf else None,
            targets.get(name),
            timing.compile_seconds,
            timing.peak_bytes and timing.peak_bytes / particles,
            float(np.mean(timing.evidences)),
            agree(reference, timing.evidences),
        )
        for name, timing in timings.items()
    ]


def agree(reference: Sequence[float], other: Sequence[float]) -> bool:
    """Within six standard errors, the estimators' difference in bias, and float32's rounding."""
    if not np.isfinite([*reference, *other]).all():
        return False
    own = np.var(reference)
    others = np.var(other) if len(other) >= 12 else own  # a slow peer runs too seldom to tell
    error = math.sqrt(own / len(reference) + others / len(other))
    allowed = 6 * error + abs(own - others) / 2 + 1e-5 * abs(np.mean(reference))
    return bool(abs(np.mean(other) - np.mean(reference)) <= allowed)


def parse_sizes(only: Collection[str], default: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (filter count, particle count) of each entry such as "64x1000" in `only`."""
    sizes = [entry.split("x") for entry in [e for e in only if e[0].isdigit()] or default]
    return [(int(filter_count), int(particle_count)) for filter_count, particle_count in sizes]


def installed(peers: Mapping[str, Any]) -> dict[str, Any]:
    """The peers that are here. The others are named."""
    found = {name: peer for name, peer in peers.items() if importlib.util.find_spec(name)}
    for name in peers.keys() - found.keys():
        print(f"{name} is not installed, and is skipped.")
    return found


class _Entrant:
    def __init__(self, way: Way, filters: int, seed: int, race: Race) -> None:
        self.runs, self.device = 0, way.device
        self.filters, self.seeds = filters, iter(range(seed * 10**6, (seed + 1) * 10**6))
        self.arguments = jax.device_put(way.arguments) if way.jitted else way.arguments
        self.seconds: list[float] = []
        self.evidences: list[float] = []
        jitted = jax.jit(way.function, compiler_options=race.compiler_options)
        self.function = jitted if way.jitted else way.function
        if race.lock is None:  # parallel runs have no time to compile each engine twice
            jax.clear_caches()  # so that no engine's tracing is paid for by an earlier one
        self.first_call = self.run()
        memory = (
            jitted.lower(self.keys(), *self.arguments).compile().memory_analysis()
            if way.on_device
            else None
        )
        self.bytes = memory and memory.temp_size_in_bytes + memory.output_size_in_bytes

    def keys(self) -> jax.Array:
        key = jax.random.key(next(self.seeds))
        return jax.random.split(key, self.filters) if self.filters > 1 else key

    def run(self) -> float:
        with jax.default_device(self.device):
            keys = jax.block_until_ready(self.keys())
            start = time.perf_counter()
            result = jax.block_until_ready(self.function(keys, *self.arguments))
            elapsed = time.perf_counter() - start
        self.runs += self.filters
        self.evidences += np.ravel(getattr(result, "log_evidence", result)).tolist()
        return elapsed

    def time_a_round(self) -> None:
        if sum(self.seconds[1:]) > _MAX_SECONDS:  # the first may have compiled again
            return
        deadline = time.perf_counter() + _SECONDS_A_ROUND
        self.seconds.append(self.run())
        while time.perf_counter() < deadline:
            self.seconds.append(self.run())

    def timing(self) -> Timing:
        fastest = min(self.seconds)
        return Timing(fastest, self.first_call - fastest, self.bytes, self.evidences)
