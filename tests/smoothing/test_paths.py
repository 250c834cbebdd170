"""Ancestral paths, backward simulation and fixed lags."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import InferenceError, ModelError
from smcgpu.compiler import program
from smcgpu.kernels import genealogy
from smcgpu.models import birth_death, nile, sir
from tests.support import (
    HALVED,
    KEY,
    NILE,
    THETA,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    replicates,
    smoothings,
)

SDS = {"sd_level": 38.0, "sd_flow": 123.0}


def culled_step(params, x, inputs):
    """Its weights are 0 or 1, so no difference in rounding can tip a resampling."""
    numpyro.sample("y", dist.Delta(numpyro.sample("dies", dist.Bernoulli(0.15))))
    return numpyro.sample("x", dist.Normal(x, 1.0))


CULLED = smcgpu.Model(WALK.init, culled_step)


def wide_proposal(params, x, inputs, data):
    numpyro.sample("x", dist.Normal(x - 0.5, 2.0))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "backward"},
        {"method": "ancestral"},
        {"method": "backward", "proposal": wide_proposal, "lookahead": lambda p, x, i, d: -x / 2},
        {"method": "ancestral", "alive": True},
    ],
    ids=lambda options: "+".join(map(str, [options["method"], *options][::2])),
)
def test_the_halved_walk(options):
    runs = smoothings(HALVED, WALK_DATA, delay=False, particles=4000, **options)
    assert_evidence(runs.log_evidence, -6.193371)
    assert_mean(runs.states.mean(1), [0.772414, 1.475862, 1.868966])
    np.testing.assert_array_equal(runs.sites["x"], runs.states)


def test_backward_simulation_keeps_early_rows_diverse():
    runs = smoothings(nile.plain, NILE, SDS, delay=False, particles=4000)
    assert runs.method == "backward"
    assert_mean(runs.mean["level"][:, [0, 28]], [1106.90, 951.25], given_to=0.005)
    assert_mean(runs.var["level"][:, 0] ** 0.5, 61.96, given_to=0.005)
    plain = smoothings(nile.plain, NILE, SDS, delay=False, particles=4000, method="ancestral")
    assert runs.distinct[:, 0].mean() > 5 * plain.distinct[:, 0].mean()


def test_a_state_that_is_drawn_a_row_late_is_still_simulated_backward():
    def step(params, x, inputs):
        return HALVED.step(params, smcgpu.value(x), inputs)

    model = smcgpu.Model(lambda params: 0.0, step)
    assert smcgpu.explain(model, WALK_DATA).shared_bytes
    runs = smoothings(model, WALK_DATA, ess_threshold=1)
    assert runs.method == "backward"
    assert_mean(runs.states.mean(1), [0.772414, 1.475862, 1.868966])
    flows = {"y": (NILE["flow"] - 900) / 100}
    paths = smcgpu.smooth(KEY, model, flows, ess_threshold=1)
    lineal = smcgpu.smooth(KEY, model, flows, ess_threshold=1, method="ancestral")
    assert paths.distinct[1] > 3 * lineal.distinct[1]


@pytest.mark.parametrize(("size", "most_light"), [(3, 10**9), (12, 0)])
def test_a_correlated_vector_that_is_drawn_late_has_the_exact_paths(size, most_light, monkeypatch):
    """The second has all of a path's parents weighed in one replay."""
    monkeypatch.setattr(program, "_LIGHT", most_light)

    def step(params, x, inputs):
        x = smcgpu.value(x)
        x = numpyro.sample("x", dist.Normal(0.4 * jnp.roll(x, 1)))
        numpyro.sample("y", dist.Normal(x.sum(), 0.5))
        return x

    y, eye = np.array([2.0, -1.0, 3.0]), np.eye(size)
    powers = [np.linalg.matrix_power(0.4 * np.roll(eye, 1, 0), n) for n in range(3)]
    root = np.block([[powers[i - j] * (j <= i) for j in range(3)] for i in range(3)])
    reading = np.kron(np.eye(3), np.ones(size)) @ root
    covariance = reading @ reading.T + np.eye(3) / 4
    exact = (root @ reading.T @ np.linalg.solve(covariance, y)).reshape(3, size)

    runs = smoothings(smcgpu.Model(lambda params: jnp.zeros(size), step), {"y": y})
    assert runs.method == "backward"
    assert_evidence(runs.log_evidence, stats.multivariate_normal(cov=covariance).logpdf(y))
    assert_mean(runs.states.mean(1)[..., 0], exact[:, 0])


def test_running_totals_stay_consistent_with_their_sites():
    sites = smcgpu.simulate(KEY, sir.model, sir.PARAMS, steps=20).sites
    paths = smcgpu.smooth(KEY, sir.model, {"reports": sites["reports"][0]}, sir.PARAMS)
    assert paths.method == "ancestral"
    np.testing.assert_array_equal(-np.diff(paths.states["s"]), paths.sites["infections"][:, 1:])


def test_draws_in_a_while_loop_are_made_again():
    def step(params, state, inputs):
        state = birth_death.step(params, state, inputs)
        numpyro.deterministic("alive", state["alive"])
        return state

    model, data = smcgpu.Model(birth_death.init, step), {"count": [14, 19, 11, 9, 12, 15]}
    for options in ({}, {"capacity": 3}, {"alive": True, "capacity": 3}):
        paths = smcgpu.smooth(KEY, model, data, birth_death.PARAMS, **options)
        np.testing.assert_array_equal(paths.sites["alive"], paths.states["alive"])


@pytest.mark.parametrize("delay", [True, False])
def test_unknown_parameters_go_with_their_paths(delay):
    def step(params, state, inputs):
        return THETA.step({"theta": smcgpu.value(params["theta"])}, state, inputs)

    runs = smoothings(smcgpu.Model(THETA.init, step, THETA.prior), {"y": [2.0, 2.0]}, delay=delay)
    assert_mean(runs.draws["theta"].mean(1), 1.0)
    assert_mean(runs.states.mean(1), [1.5, 1.5])
    assert_mean((runs.states[..., 0] * runs.draws["theta"]).mean(1), 1.5 + 0.25)


def test_a_few_early_paths_warn():
    with pytest.warns(smcgpu.CollapseWarning, match="few distinct"):
        smcgpu.smooth(KEY, nile.plain, NILE, SDS, delay=False, particles=100, method="ancestral")


@pytest.mark.parametrize(
    "options",
    [{}, {"ess_threshold": 1}, {"ess_threshold": 0.02}, {"resampler": "metropolis"}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::smcgpu.CollapseWarning")
def test_a_tree_that_starts_too_small_gives_the_paths_of_a_full_stack(options):
    options = options | {"delay": False, "method": "ancestral", "particles": 300, "draws": 50}
    stack, tree = (
        smcgpu.smooth(KEY, CULLED, {"y": np.zeros(100)}, capacity=room, **options)
        for room in (None, 3)
    )
    assert len(np.unique(stack.states)) > 500
    np.testing.assert_allclose(tree.states, stack.states, atol=1e-4)


def test_a_chaotic_state_is_never_remade_wrongly(monkeypatch):
    """The replay is nudged, as another compiler's rounding would, and the map magnifies that."""

    def step(params, x, inputs):
        x = (x * 101 + numpyro.sample("noise", dist.Normal(0.0, 0.01))) % 1
        numpyro.sample("y", dist.Delta(numpyro.sample("dies", dist.Bernoulli(0.15))))
        return x

    model, data = smcgpu.Model(lambda params: 0.3, step), {"y": np.zeros(60)}
    stack = smcgpu.smooth(KEY, model, data, draws=20, delay=False)
    repeat = smcgpu.compiler.program.Program.repeat
    monkeypatch.setattr(
        "smcgpu.compiler.program.Program.repeat",
        lambda self, old, *rest: repeat(self, jax.tree.map(lambda x: x + 1e-7, old), *rest),
    )
    np.testing.assert_array_equal(
        smcgpu.smooth(KEY, model, data, draws=20, delay=False, capacity=8).states, stack.states
    )


def test_under_jit_a_full_tree_is_reported():
    def run(capacity):
        options = {"delay": False, "method": "ancestral", "capacity": capacity}
        return jax.jit(lambda key: smcgpu.smooth(key, CULLED, {"y": np.zeros(100)}, **options))(KEY)

    with pytest.raises(InferenceError, match="Raise capacity"):
        run(4).check()
    np.testing.assert_allclose(run(80).check().states, run(None).states, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_keeps_exactly_the_ancestors_of_the_living(seed):
    rng, size, rows = np.random.default_rng(seed), 20, 30
    tree, paths = genealogy.Tree.of(jnp.arange(size), size * rows), np.arange(size)[:, None]
    for row in range(1, rows):
        ancestors, labels = rng.integers(size, size=size), row * size + np.arange(size)
        tree = tree.extended(jnp.asarray(labels), jnp.asarray(ancestors))
        paths = np.column_stack([paths[ancestors], labels])
    places, end = jnp.arange(len(tree.parents)), tree.newest + size
    marks = ((places >= tree.newest) & (places < end)).astype(np.int32)
    for found, first, count in (
        genealogy.survivors_in_turn(tree.parents, marks, end),
        genealogy.survivors_by_doubling(rows, tree.parents, marks, end),
    ):
        np.testing.assert_array_equal(found[first : first + count], np.unique(paths))
    tree = tree.pruned(size, rows)
    assert tree.newest + size == len(np.unique(paths))
    places = tree.newest + np.arange(size)
    for row in reversed(range(rows)):
        np.testing.assert_array_equal(tree.nodes[places], paths[:, row])
        places = tree.parents[places]


def test_smoothing_works_under_vmap_and_grad():
    def first_mean(y, delay):
        return smcgpu.smooth(KEY, HALVED, {"y": y}, delay=delay).mean[0]

    rows = jnp.eye(3)
    slopes = jax.grad(first_mean)(rows[0], True)
    np.testing.assert_allclose(slopes, jax.vmap(first_mean, (0, None))(rows, True), rtol=1e-5)
    np.testing.assert_allclose(slopes @ WALK_DATA["y"], 0.772414, rtol=1e-5)
    assert jnp.isfinite(jax.grad(first_mean)(rows[0], False)).all()


def test_a_fault_is_named():
    with pytest.raises(InferenceError, match=r"row 0.*'x'"):
        smcgpu.smooth(KEY, WALK, WALK_DATA, {"sd": -1.0})


def test_a_fixed_lag_is_exact_with_an_exact_plan():
    result = smcgpu.filter(KEY, nile.plain, NILE, SDS, lag=5, particles=1)
    assert np.isnan(result.lagged_mean["level"][:5]).all()
    for rows in (6, 40):
        paths = smcgpu.smooth(KEY, nile.plain, {"flow": NILE["flow"][:rows]}, SDS, draws=1)
        for ours, whole in ((result.lagged_mean, paths.mean), (result.lagged_var, paths.var)):
            np.testing.assert_allclose(ours["level"][rows - 1], whole["level"][-6], rtol=1e-5)


def test_a_fixed_lag_from_particles():
    runs = replicates(HALVED, WALK_DATA, lag=2, ess_threshold=1)
    assert_mean(runs.lagged_mean[:, 2], 0.772414)


def test_a_fixed_lag_in_a_partly_marginalised_model():
    data, params = {"flow": NILE["flow"][22:32]}, SDS | {"p_jump": 0.1, "sd_jump": 250.0}
    lagged = replicates(nile.jumps, data, params, lag=4, delay=True, ess_threshold=1, runs=20)
    whole = smoothings(nile.jumps, data, params, runs=20)
    assert_mean(lagged.lagged_mean["level"][:, -1] - whole.mean["level"][:, -5], 0.0)


def test_a_lag_with_moves_is_refused():
    with pytest.raises(ModelError, match="move=None"):
        smcgpu.filter(KEY, nile.plain, NILE, lag=3)
