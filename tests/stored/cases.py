"""The models and data of the stored streams and checkpoints. Editing one invalidates its fixtures.

`python -m tests.stored.cases DIRECTORY` writes the fixtures in the current formats.
"""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.inference import checkpoints, jobs

SAVED_ROW_COUNT = 12
CHECKPOINT_NAME = "walk"
READINGS = np.round(np.sin(np.arange(20.0)) + 0.1 * np.arange(20), 2)
FLIPS = (READINGS > 0.5).astype(int)


def init_zero(params):
    return 0.0


def step_walk(params, state, inputs):
    x = numpyro.sample("x", dist.Normal(state, 0.5))
    numpyro.sample("y", dist.Normal(x, 1.0))
    return x


def sample_location():
    return {"location": numpyro.sample("location", dist.Normal(0.0, 1.0))}


def step_location(params, state, inputs):
    return step_walk(params, params["location"], inputs)


def init_regime(params):
    return numpyro.sample("first", dist.Bernoulli(0.5))


def step_regime(params, state, inputs):
    regime = numpyro.sample("regime", dist.Bernoulli(jnp.where(state, 0.9, 0.2)))
    numpyro.sample("y", dist.Normal(2.0 * regime, 1.0))
    return regime


def sample_bias():
    return {"bias": numpyro.sample("bias", dist.Beta(2.0, 3.0))}


def step_coin(params, state, inputs):
    numpyro.sample("y", dist.Bernoulli(params["bias"]))
    return state


WALK = smcgpu.Model(init_zero, step_walk)


class StreamCase(NamedTuple):
    model: smcgpu.Model
    observations: np.ndarray
    options: dict

    def create_stream(self, seed):
        stream = smcgpu.Stream(jax.random.key(seed), self.model, particles=200, **self.options)
        stream.extend({"y": self.observations[:SAVED_ROW_COUNT]})
        return stream


STREAM_CASES = {
    "lag": StreamCase(WALK, READINGS, {"lag": 2}),
    "lag_particles": StreamCase(WALK, READINGS, {"lag": 2, "delay": False}),
    "move": StreamCase(
        smcgpu.Model(init_zero, step_location, sample_location),
        READINGS,
        {"move": smcgpu.RandomWalk(rows=0), "delay": False},
    ),
    "table": StreamCase(smcgpu.Model(init_regime, step_regime), READINGS, {}),
    "conjugate": StreamCase(smcgpu.Model(init_zero, step_coin, sample_bias), FLIPS, {}),
}


def run_filter(seed=0, model=WALK):
    return smcgpu.filter(jax.random.key(seed), model, {"y": READINGS}, particles=200, delay=False)


def run_smoother(seed=0, model=WALK):
    return smcgpu.smooth(jax.random.key(seed), model, {"y": READINGS}, particles=10, draws=10)


def save_interrupted_call(call, directory, name=CHECKPOINT_NAME):
    """Run `call` in chunks, and interrupt it once it has saved `SAVED_ROW_COUNT` rows."""
    offer = checkpoints.Keeper.offer

    def save_and_interrupt(*arguments):
        offer(*arguments)
        raise KeyboardInterrupt

    with (
        mock.patch.dict(jobs._LONG, {jax.default_backend(): 0}),
        mock.patch.object(jobs.Pace, "start", return_value=SAVED_ROW_COUNT),
        mock.patch.object(checkpoints.Keeper, "offer", save_and_interrupt),
        smcgpu.checkpointing(directory, every=0, name=name),
        contextlib.suppress(KeyboardInterrupt),
    ):
        call()


def write_fixtures(directory):
    (directory / "streams").mkdir(parents=True)
    for name, case in STREAM_CASES.items():
        case.create_stream(0).save(directory / "streams" / f"{name}.ckpt")
    for call in (run_filter, run_smoother):
        save_interrupted_call(call, directory / "checkpoints")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
