"""A discarded model's programs are freed, and a live model's are kept."""

import gc
import weakref

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import smcgpu
from smcgpu.compiler.trace_cache import MAX_RECENT_PROGRAMS
from smcgpu.inference.problem import step_graph
from tests.stored.cases import init_zero, sample_location
from tests.support import KEY, WALK_DATA


class Experiment:
    """It refers to its model, whose `step` refers back to it."""

    def __init__(self, sd):
        self.sd, self.model = sd, smcgpu.Model(init_zero, self.step, sample_location)

    def step(self, params, state, inputs):
        numpyro.sample("y", dist.Normal(params["location"], self.sd))
        return state


def run_stream(model, directory):
    stream = smcgpu.Stream(KEY, model, particles=1)
    stream.update({"y": 1.0})
    stream.save(directory / "stream.ckpt")


CALLS = {
    "filter": lambda model, _: smcgpu.filter(KEY, model, WALK_DATA, particles=1),
    "stream": run_stream,
    "smooth": lambda model, _: smcgpu.smooth(KEY, model, WALK_DATA, particles=1, draws=1),
    "simulate": lambda model, _: smcgpu.simulate(KEY, model, steps=1),
    "pmmh": lambda model, _: smcgpu.pmmh(KEY, model, WALK_DATA),
    "gibbs": lambda model, _: smcgpu.particle_gibbs(KEY, model, WALK_DATA),
    "smc2": lambda model, _: smcgpu.smc2(KEY, model, WALK_DATA),
}


def trace_other_models():
    for index in range(MAX_RECENT_PROGRAMS):
        step_graph(Experiment(100.0 + index).model, None, None)
    for _ in range(3):  # JAX's caches release an entry only once its weak key has been collected
        gc.collect()


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("filter", "stream"))) for x in CALLS],
)
def test_discarded_model_is_freed(name, tmp_path):
    experiment = Experiment(1.5)
    CALLS[name](experiment.model, tmp_path)
    references = [weakref.ref(x) for x in (experiment, step_graph(experiment.model, None, None))]
    del experiment
    trace_other_models()
    assert [reference() for reference in references] == [None, None]


def test_thirty_models_leave_few_programs():
    references = []
    for sd in np.linspace(2, 3, 30):
        smcgpu.explain(model := Experiment(sd).model, WALK_DATA)
        references.append(weakref.ref(step_graph(model, None, None)))
    for _ in range(3):
        gc.collect()
    assert sum(reference() is not None for reference in references) == MAX_RECENT_PROGRAMS


def test_live_model_keeps_its_compiled_code(compilations):
    model = Experiment(1.75).model
    CALLS["filter"](model, None)
    trace_other_models()
    compilations.clear()
    CALLS["filter"](model, None)
    assert not compilations
