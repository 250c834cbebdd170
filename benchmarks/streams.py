"""The stream models over a million rows: memory, float32's error, and the time of one update."""

import importlib
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import signal

import smcgpu
from benchmarks.library import example
from benchmarks.timing import Line, Race
from smcgpu.models import robot, tracking

_ROWS, _BLOCK, _PARTICLES = 1_000_000, 50_000, 100
_MODELS = "kalman hold_first random_walk coin gaussian_gaussian outlier robot slam tree wheels"
_STEERING = np.array([0.5, 1.0, 0.0])


def run(race: Race, only: Any) -> Iterator[Line]:
    for name in (*_MODELS.split(), "late_fix", "tracking"):
        if not only or name in only:
            yield from _stream(name)


def _stream(name: str) -> Iterator[Line]:
    model = importlib.import_module(f"smcgpu.models.{name}").model
    params, data, inputs = _series(name, model)

    def begun() -> smcgpu.Stream:
        return smcgpu.Stream(jax.random.key(0), model, params, particles=_PARTICLES, move=None)

    def streamed() -> tuple[smcgpu.Stream, list[int]]:
        stream, held = begun(), []
        for start in range(0, _ROWS, _BLOCK):
            stream.extend(*jax.tree.map(lambda x, at=start: x[at : at + _BLOCK], (data, inputs)))
            held.append(sum(array.nbytes for array in jax.live_arrays()))
        return stream, held

    start = time.perf_counter()
    stream, held = streamed()
    seconds, evidence = time.perf_counter() - start, stream.log_evidence
    line = Line(name, "Stream", seconds, "s in all", None, None, 0, None, evidence, True)
    yield line
    yield line.beside(held[-1] - held[0], "bytes gained", agrees=held[-1] <= held[0])
    fresh, times = begun(), []
    for number in range(1000):
        row = jax.tree.map(lambda x, at=number: x[at], (data, inputs))
        start = time.perf_counter()
        fresh.update(*row)
        times.append(time.perf_counter() - start)
    yield line.beside(1e6 * float(np.median(times)), "us an update", target=200)
    if smcgpu.explain(model, data, params, inputs=inputs).exact:
        # In a process of its own, since JAX remembers the precision that it gave a constant.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            exact = pool.apply(_in_float64, (name, data, inputs))
        error = abs(evidence - exact) / max(abs(exact), 1)
        yield line.beside(error, "relative error", target=1e-6)


def _in_float64(name: str, data: Any, inputs: Any) -> float:
    jax.config.update("jax_enable_x64", True)
    model = importlib.import_module(f"smcgpu.models.{name}").model
    result = smcgpu.filter(jax.random.key(0), model, data, inputs=inputs, particles=1)
    return float(result.log_evidence)


def _series(name: str, model: smcgpu.Model) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The params, data and inputs."""
    rng = np.random.default_rng(0)
    if name == "tracking":  # clutter alone, in which objects are still born and die
        points = rng.uniform(-10, 10, (_ROWS, 8, 2)).astype(np.float32)
        points[np.arange(8) > rng.poisson(2.0, (_ROWS, 1))] = np.nan
        return tracking.PARAMS | {"clutter": 2.0}, {}, {"points": points}
    if name in ("robot", "late_fix"):
        return None, *_driven(rng, name == "late_fix")
    inputs = {"row": np.zeros(_ROWS, np.int32)}
    sites = smcgpu.simulate(jax.random.key(1), model, steps=_ROWS).sites
    return None, {site: np.asarray(sites[site][0]) for site in example(name).table.observed}, inputs


def _driven(rng: np.random.Generator, late: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """A robot that is steered back to its start, with a fix in every 50th row."""
    closed = robot.MOTION - np.outer(robot.THRUST, _STEERING)
    noise = rng.normal(0, robot.JITTER, (_ROWS, 3))
    states = signal.dlsim((closed, np.eye(3), np.eye(3), np.zeros((3, 3)), 1), noise)[1]
    rows, lags = np.arange(_ROWS), rng.integers(2, 6, _ROWS) * late
    fixes = np.where(rows % 50 == 49, rng.normal(states[rows - lags, 0], 0.5), np.nan)
    data = {"acceleration": rng.normal(states[:, 2], 0.2), "fix": fixes}
    return data, {"command": np.append(0.0, -states[:-1] @ _STEERING), "lag": lags}
