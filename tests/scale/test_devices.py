"""One job over several devices, in chunks, and too large for any."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smcgpu
from smcgpu.inference import memory
from smcgpu.models import birth_death, mixed, nile, volatility
from tests.support import KEY, NILE, THETA, WALK, WALK_DATA, assert_mean

pytestmark = pytest.mark.devices

CPUS = jax.devices("cpu")
JUMPS = {"p_jump": 0.02, "sd_jump": 250.0, "sd_level": 10.0, "sd_flow": 125.0}
RETURNS = {"y": np.random.default_rng(0).normal(0, 0.6, 6)}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(CPUS[0]):
        yield


def assert_close(one, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-4, 2e-5), one, other)


@pytest.mark.parametrize(
    "how", [{"devices": CPUS}, {"chunk": 50}, {"devices": CPUS[:2], "chunk": 7}]
)
@pytest.mark.parametrize(
    ("model", "params", "data"),
    [
        (volatility.model, volatility.PARAMS, RETURNS),
        (mixed.model, {}, {"y_n": [0.1, 0.3, -0.2], "y_l": [0.5, 0.4, 1.0]}),
    ],
)
@pytest.mark.filterwarnings("ignore::smcgpu.CollapseWarning")
def test_no_draw_changes(model, params, data, how):
    def run(**options):
        result = smcgpu.filter(
            KEY, model, data, params, particles=128, ess_threshold=0.9, **options
        )
        return result.log_evidence, result.mean, result.var, result.particles

    assert_close(run(**how), run())


def test_the_walk_has_its_known_answers_and_its_gradient():
    def run(sd, key):
        options = {"delay": False, "devices": CPUS, "quantiles": [0.5]}
        result = smcgpu.filter(key, WALK, WALK_DATA, {"sd": sd}, particles=4000, **options)
        return result.log_evidence, (result.mean, result.quantiles[0.5])

    exact = jax.grad(lambda sd: smcgpu.filter(KEY, WALK, WALK_DATA, {"sd": sd}).log_evidence)(1.0)
    each = jax.jit(jax.value_and_grad(run, has_aux=True))
    runs = [jax.device_get(each(1.0, key)) for key in jax.random.split(KEY, 30)]
    (evidences, centres), slopes = jax.tree.map(lambda *x: np.stack(x), *runs)
    assert_mean(evidences, -5.231598)
    assert_mean(slopes, exact)
    for centre in centres:
        assert_mean(centre, np.array([0.5, 1.4, 2.384615]))


def test_an_unknown_is_moved_across_devices():
    runs = [
        smcgpu.filter(key, THETA, {"y": [2.0]}, delay=False, devices=CPUS).draws["theta"].mean()
        for key in jax.random.split(KEY, 20)
    ]
    assert_mean(np.array(runs), 2 / 3)


def test_a_fault_is_named():
    with pytest.raises(smcgpu.InferenceError, match=r"row 0.*'x'"):
        smcgpu.filter(KEY, WALK, WALK_DATA, {"sd": -1.0}, delay=False, devices=CPUS)


def compiled(model, data, params, **options):
    def run(key):
        result = smcgpu.filter(key, model, data, params, particles=2**20, delay=False, **options)
        return result.log_evidence, result.mean, result.particles

    return jax.jit(run).lower(KEY).compile()


@pytest.mark.parametrize("resampler", ["systematic", "multinomial"])
def test_no_device_holds_an_array_of_all_particles(resampler):
    program = compiled(nile.jumps, NILE, JUMPS, devices=CPUS, resampler=resampler).as_text()
    lengths = {int(n) for n in re.findall(r"[fsu]32\[(\d+)[,\]]", program)}
    assert 2**18 <= max(lengths) <= 2**18 * 9 // 8


def test_chunks_bound_the_working_memory():
    def step(params, x, inputs):
        return WALK.step(params, jnp.sort(x * params["w"])[50], inputs)

    def peak(**options):
        program = compiled(smcgpu.Model(WALK.init, step), WALK_DATA, {"w": np.ones(200)}, **options)
        return program.memory_analysis().temp_size_in_bytes / 2**20

    assert peak(chunk=4096) < 4 * (4 + 8) < peak() / 10


def test_a_loop_of_unknown_length_runs_in_chunks():
    data = {"count": [3, 4]}
    options = {"particles": 512, "ess_threshold": 0}
    alone, shared = (
        smcgpu.filter(KEY, birth_death.model, data, birth_death.PARAMS, **options, **how)
        for how in ({}, {"devices": CPUS, "chunk": 32})
    )
    assert_close(shared.log_weights, alone.log_weights)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (smcgpu.pmmh, {"particles": 16, "warmup": 5, "draws": 5}),
        (smcgpu.particle_gibbs, {"particles": 4, "warmup": 0, "draws": 3}),
        (smcgpu.smc2, {"particles": 8, "param_particles": 32, "max_particles": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore::smcgpu.ConvergenceWarning")
def test_chains_and_parameter_particles_spread(method, options):
    alone, shared = (
        method(KEY, THETA, {"y": [2.0, 1.0]}, delay=False, devices=devices, **options).draws
        for devices in (None, CPUS)
    )
    assert_close(shared, alone)


def test_starts_and_replicates_spread():
    starts = [{"theta": x} for x in (-1.0, 0.0, 3.0, 4.0)]
    ends = smcgpu.fit(KEY, THETA, {"y": [2.0]}, start=starts, devices=CPUS).ends["theta"]
    np.testing.assert_allclose(ends, 2, 1e-3)

    def run(key):
        return smcgpu.filter(key, WALK, WALK_DATA, particles=64, delay=False).log_evidence

    shared = smcgpu.replicate(run, keys := jax.random.split(KEY, 8), devices=CPUS)
    assert len(shared.devices()) == 4
    assert_close(shared, jax.jit(jax.vmap(run))(keys))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": CPUS[:3]}, "Use 1,002"),
        ({"devices": 99}, "more than the"),
        ({"devices": "gpu"}, "whole number"),
        ({"devices": [CPUS[0]] * 2}, "distinct"),
        ({"devices": CPUS, "alive": True}, "one device"),
        ({"chunk": 0}, "chunk"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(smcgpu.ModelError, match=message):
        smcgpu.filter(KEY, WALK, WALK_DATA, **options)


def test_a_programs_memory_is_counted_once_for_each_shape(monkeypatch):
    counted, count = [], memory.bytes_needed
    monkeypatch.setattr(memory, "bytes_needed", lambda *a: counted.append(len(a[1])) or count(*a))
    doubled = jax.jit(lambda x: 2 * x)
    for size in (3, 3, 4, 3):
        memory.check_fits(doubled, np.ones(size))
    assert counted == [3, 4]


def test_a_job_that_one_device_refuses_may_fit_another(monkeypatch):
    first, second = jax.devices("cpu")[:2]
    monkeypatch.setattr(memory, "bytes_for_each", lambda devices: 1 if devices == [first] else 1e9)
    doubled = jax.jit(lambda x: 2 * x)
    with jax.default_device(first), pytest.raises(smcgpu.ModelError, match="GiB on each device"):
        memory.check_fits(doubled, np.ones(3))
    with jax.default_device(second):
        memory.check_fits(doubled, np.ones(3))
    memory.check_fits(doubled, jax.device_put(np.ones(3), second))


def test_a_job_that_cannot_fit_is_refused_before_it_starts(monkeypatch):
    with pytest.raises(smcgpu.ModelError, match=r"needs \S+ GiB on each device.*Use about"):
        smcgpu.simulate(KEY, WALK, steps=10**5, draws=10**8)
    monkeypatch.setattr(memory, "bytes_for_each", lambda devices: 2**25)
    with pytest.raises(smcgpu.ModelError, match="GiB on each device"):
        smcgpu.filter(KEY, WALK, WALK_DATA, particles=10**7, delay=False)


@pytest.mark.parametrize("is_long", [False, True])
def test_one_named_device_overrides_the_default_and_committed_arguments(is_long, request):
    first, second = CPUS[:2]
    if is_long:
        request.getfixturevalue("all_long")
    with jax.default_device(second):
        for key in (KEY, jax.device_put(KEY, second)):
            result = smcgpu.filter(key, WALK, WALK_DATA, devices=[first])
            assert result.mean.devices() == {first}
        assert smcgpu.replicate(jnp.sin, jnp.ones(2), devices=[first]).devices() == {first}
        assert smcgpu.filter(KEY, WALK, WALK_DATA).mean.devices() == {second}
