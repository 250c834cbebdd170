"""Rows taken as they come."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import smcgpu
from smcgpu import InferenceError, ModelError, Stream
from smcgpu.models import influenza, nile, robot
from tests.support import KEY, NILE, WALK, assert_mean, observing

SDS = {"sd_level": 38.0, "sd_flow": 123.0}
JUMPS = SDS | {"p_jump": 0.05, "sd_jump": 250.0}
FIELDS = ("increments", "ess", "mean", "var", "quantiles", "lagged_mean", "predicted")


@pytest.mark.parametrize(
    ("model", "params", "options"),
    [
        (nile.plain, SDS, {"lag": 3}),
        (nile.plain, SDS, {"delay": False, "quantiles": [0.5], "predict": True}),
        (nile.jumps, JUMPS, {}),
        (nile.plain, SDS, {"delay": False, "move": smcgpu.RandomWalk(), "ess_threshold": 0.8}),
        (nile.plain, {"sd_flow": 123.0}, {"move": smcgpu.RandomWalk(rows=0)}),
    ],
    ids=["exact", "drawn", "mixed", "window", "unknown"],
)
def test_rows_and_blocks_agree_with_the_filter(model, params, options):
    flows = np.where(np.arange(30) == 4, np.nan, NILE["flow"][:30])
    whole = smcgpu.filter(KEY, model, {"flow": flows}, params, particles=100, **options)
    stream = Stream(KEY, model, params, particles=100, **options)
    singles = [stream.update({} if np.isnan(y) else {"flow": y}) for y in flows[:8]]
    block = stream.extend({"flow": flows[8:]})
    for field in FIELDS:
        ours = jax.tree.map(
            lambda rest, *first: np.concatenate([first, rest]),
            *(getattr(each, field) for each in (block, *singles)),
        )
        for a, b in zip(*map(jax.tree.leaves, (ours, getattr(whole, field))), strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-4)
    np.testing.assert_allclose(stream.log_evidence, whole.log_evidence, rtol=1e-6)
    assert stream.rows == 30
    assert stream.particles["level"].shape == stream.log_weights.shape == (100,)


def test_a_controller_closes_the_loop_and_rows_may_lack_sites():
    stream, rng = Stream(KEY, robot.model, particles=1), np.random.default_rng(0)
    command, commands, rows = 0, [], []  # a whole number at first, as people write it
    for number in range(12):
        rows.append({"acceleration": rng.normal()} | ({"fix": 1.0} if number % 5 == 4 else {}))
        commands.append(command)
        summary = stream.update(rows[-1], {"command": command})
        command = -0.1 * jax.tree.leaves(summary.mean)[0].sum()
    whole = smcgpu.filter(KEY, robot.model, pd.DataFrame(rows), inputs={"command": commands})
    np.testing.assert_allclose(stream.log_evidence, whole.log_evidence, rtol=1e-5)


def test_a_reading_that_the_model_reads_may_go_missing_later():
    def step(params, last, inputs):
        return numpyro.sample("y", dist.Normal(0.5 * last, 1.0))

    model = smcgpu.Model(lambda params: 0.0, step)
    stream = Stream(KEY, model)
    for y in (1.0, None, 3.0):
        stream.update(pd.Series({"y": y}))
    whole = smcgpu.filter(KEY, model, {"y": [1.0, np.nan, 3.0]})
    np.testing.assert_allclose(stream.log_evidence, whole.log_evidence, rtol=1e-6)


def test_a_total_of_counts_is_enumerated_as_the_data_grows():
    def excess(key):
        stream = Stream(key, influenza.model)
        for count in influenza.IN_BED[:3]:
            stream.update({"in_bed": count})
        whole = smcgpu.filter(key, influenza.model, {"in_bed": influenza.IN_BED[:3]})
        return stream.log_evidence - whole.log_evidence

    assert_mean(list(map(excess, jax.random.split(KEY, 10))), 0.0)


def test_a_site_that_changes_the_plan_must_be_announced():
    stream = Stream(KEY, WALK, delay=False)
    stream.update({"y": 1.0})
    assert stream.update({"x": 0.25}).mean == pytest.approx(0.25)

    def step(params, state, inputs):
        numpyro.sample("count", dist.Multinomial(3, state))
        return state

    model = smcgpu.Model(lambda params: numpyro.sample("p", dist.Dirichlet(jnp.ones(2))), step)
    stream = Stream(KEY, model)
    stream.update({"count": [1, 2]})
    with pytest.raises(ModelError, match=r"missing=\['count'\]"):
        stream.update({})
    assert stream.update({"count": [1, 2]}).mean == pytest.approx([3 / 8, 5 / 8])


def test_a_bad_row_leaves_the_stream_as_it_was():
    stream = Stream(KEY, observing(lambda params: dist.Binomial(10, 0.3)))
    before = stream.extend({"y": [2, 3]}).log_evidence
    with pytest.raises(InferenceError, match=r"row 3.*'y'") as caught:
        stream.extend({"y": [4, 11, 2]})
    assert len(caught.value.result.ess) == 1
    for row, message in (
        ({"y": np.inf}, "finite"),
        ({"yy": 1}, "no site"),
        ({"y": [1, 2]}, "shape"),
    ):
        with pytest.raises(ModelError, match=message):
            stream.update(row)
    with pytest.raises(ModelError, match="first row's had"):
        stream.update({"y": 1}, {"extra": 1.0})
    assert (stream.rows, stream.log_evidence) == (2, before)
    assert stream.update({"y": 4}).log_evidence < before


def test_a_drawn_unknown_needs_a_choice():
    with pytest.raises(ModelError, match="move=None"):
        Stream(KEY, nile.plain).update({"flow": 1120.0})
    stream = Stream(KEY, nile.plain, move=None)
    stream.update({"flow": 1120.0})
    assert stream.draws["sd_flow"].shape == (1000,)


def test_a_priors_running_sums_do_not_drift():
    """In plain float32, a million tenths come to 100,958, and a count stops at 2**24."""

    def init(params):
        return numpyro.sample("rate", dist.Gamma(1.0, 1.0)), numpyro.sample(
            "p", dist.Beta(2**24, 1)
        )

    def step(params, state, inputs):
        numpyro.sample("count", dist.Poisson(0.1 * state[0]))
        numpyro.sample("flip", dist.Bernoulli(state[1]))
        return state

    flips = np.arange(10**6) % 2
    stream = Stream(KEY, smcgpu.Model(init, step), particles=1)
    rate, chance = stream.extend({"count": np.ones(10**6), "flip": flips}).mean
    np.testing.assert_allclose(rate[-1], (1 + 1e6) / (1 + 1e5), rtol=1e-6)
    np.testing.assert_allclose(chance[-1], (2**24 + 5e5) / (2**24 + 1 + 1e6), rtol=1e-6)


def test_later_rows_compile_nothing_and_keep_nothing(compilations):
    stream = Stream(KEY, nile.jumps, JUMPS, particles=100, lag=2)
    stream.update({"flow": 1000.0})
    stream.update({"flow": 1000.0})
    compilations.clear()
    arrays = len(jax.live_arrays())
    for flow in NILE["flow"]:
        stream.update({"flow": int(flow)})
    assert not compilations
    assert len(jax.live_arrays()) <= arrays
