import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import smcgpu
from smcgpu.compiler.graph import trace
from smcgpu.kernels import gaussian
from smcgpu.kernels.compression import compress
from smcgpu.models import nile
from tests.support import (
    KEY,
    NILE,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_matches_dense_gaussian,
    assert_mean,
    drawn_sites,
    kalman,
    memoryless,
    observing,
    replicates,
    walk_step,
)

MATRIX = np.array(
    [[0.5, 0.2, 0.0, 0.0], [0.0, 0.7, 0.0, 0.1], [0.3, 0.0, 0.4, 0.0], [0.0, 0.0, 0.0, 0.9]],
    np.float32,
)

# Each is affine in a 4-vector x and a scalar s, given a row's inputs.
AFFINE = [
    lambda x, s, row: MATRIX @ x,
    lambda x, s, row: x @ row["matrix"] / 2,
    lambda x, s, row: jnp.roll(x, 1) - 0.5 * s,
    lambda x, s, row: x.at[1].set(s).at[jnp.array([0, 0, 3])].add(x[:3] / 3),
    lambda x, s, row: jnp.where(row["mask"], x, 1 - x[::-1]),
    lambda x, s, row: jnp.stack([x[0], x.mean(), 2.0, s + x[3] + s]),
    lambda x, s, row: x.reshape(2, 2).T.ravel() * row["matrix"][0],
    lambda x, s, row: x[row["index"]] + jnp.cumsum(x) / 4,
    lambda x, s, row: jnp.concatenate(jnp.split(x, [1])[::-1]).at[row["index"]].set(-s),
    lambda x, s, row: jax.jit(lambda y: jnp.einsum("ij,j->i", MATRIX, y) + y / 3)(x),
    lambda x, s, row: jnp.pad(x[jnp.array([2, 0, 2])], (0, 1)) + row["t"],
    lambda x, s, row: jax.lax.cond(row["t"] > 1, lambda: MATRIX @ x, lambda: s - x),
    lambda x, s, row: jnp.linalg.solve(jnp.eye(4) + MATRIX, x) ** 1,
    lambda x, s, row: jax.scipy.linalg.solve_triangular(jnp.eye(4) + MATRIX, x + s),
    lambda x, s, row: jnp.convolve(x, jnp.array([0.2, 0.5, 0.1]), "same"),
    lambda x, s, row: x * jnp.array([0.9, -0.5, 0.0, 1.0]),
]


@pytest.mark.parametrize("seed", range(len(AFFINE)))
def test_random_affine_programs_match_a_dense_joint_gaussian(seed):
    rng = np.random.default_rng(seed)
    move, read, keep = (AFFINE[i] for i in (seed, *rng.integers(len(AFFINE), size=2)))
    factor = rng.normal(size=(4, 1 + seed % 4))  # singular, mostly
    inputs = {
        "matrix": rng.normal(size=(4, 4, 4)),
        "mask": rng.uniform(size=(4, 4)) < 0.5,
        "index": rng.integers(4, size=4),
    }
    data = {
        "y": np.where(rng.uniform(size=(4, 4)) < 0.3, np.nan, rng.normal(size=(4, 4))),
        "w": rng.normal(size=4),
    }

    def noisy(name, loc, joint, matrix):
        return sample(
            name, dist.MultivariateNormal(loc, matrix) if joint else dist.Normal(loc, 0.7)
        )

    def init(params):
        return {
            "x": sample("x", dist.Normal(jnp.arange(4.0), 1.0)) if seed % 3 else jnp.ones(4),
            "s": 0.0,
        }

    def step(params, state, row):
        s = sample("s", dist.Normal(0.5 * state["s"], 1.0))
        x = noisy(
            "x", move(state["x"], state["s"], row), seed % 2, factor @ factor.T + 1e-9 * np.eye(4)
        )
        y = noisy("y", read(x, s, row), seed % 3 == 1, np.eye(4) + 0.4)
        sample("w", dist.Normal(s - x[2], 0.5))
        return {"x": keep(x + 0.3 * y if seed % 4 == 0 else x, s, row), "s": s}

    model = smcgpu.Model(init, step)
    assert smcgpu.explain(model, data, inputs=inputs).exact
    assert_matches_dense_gaussian(model, data, inputs=inputs)


@pytest.mark.parametrize(("seed", "particles"), [(0, 1), (1, 1000)])
def test_an_exact_plan_is_right_to_rounding_whatever_the_key_or_the_particles(seed, particles):
    params = {"sd_level": 38, "sd_flow": 123}
    result = smcgpu.filter(jax.random.key(seed), nile.plain, NILE, params, particles=particles)
    np.testing.assert_allclose(result.log_evidence, -639.263174, rtol=2e-7)
    np.testing.assert_allclose(
        [result.mean["level"][-1], result.var["level"][-1] ** 0.5], [799.0574, 63.3043], rtol=1e-6
    )
    assert (result.ess == particles).all()
    assert smcgpu.explain(nile.plain, NILE, params).bytes_per_particle == 0


def test_an_exact_plans_quantiles_and_particles_are_draws_from_the_posterior():
    result = replicates(WALK, WALK_DATA, particles=20_000, quantiles=[0.9], delay=True)
    posterior = stats.norm([0.5, 1.4, 2.384615], np.sqrt([0.5, 0.6, 0.615385]))
    assert_mean(result.quantiles[0.9], posterior.ppf(0.9))
    assert_mean(result.particles.var(-1, ddof=1), 0.615385)


def test_a_precise_reading_of_a_vague_prior():
    def step(params, x, inputs):
        x = sample("x", dist.Normal(np.array([[1.0, 1.0], [0.0, 1.0]]) @ x, 1e-3))
        sample("y", dist.Normal(x[0], 1e-2))
        return x

    model = smcgpu.Model(lambda params: sample("first", dist.Normal(jnp.zeros(2), 1e3)), step)
    y = 0.01 * np.arange(50) + np.random.default_rng(0).normal(0, 1e-2, 50)
    eye = np.eye(2)
    exact = kalman(
        y[:, None],
        np.triu(np.ones((2, 2))),
        1e-6 * eye,
        eye[:1],
        np.array([[1e-4]]),
        np.zeros(2),
        1e6 * eye,
    )
    np.testing.assert_allclose(
        smcgpu.filter(KEY, model, {"y": y}).log_evidence, exact[0], atol=0.01
    )

    def body(params, inputs):
        sample("y", dist.Normal(x := sample("x", dist.Normal()), 1e-4))
        return x

    np.testing.assert_allclose(
        smcgpu.filter(KEY, memoryless(body), {"y": [1.0]}).var, 1e-8, rtol=1e-5
    )


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_large_root_is_right_as_a_list_of_reflections_and_once_that_overflows(blocks):
    rng, batches = np.random.default_rng(0), [slice(0, 1), slice(1, 6), slice(6, 7)]
    forms, noise = rng.normal(size=(7, 14, blocks)), rng.uniform(0.1, 1, (7, blocks))
    seen = rng.uniform(size=(7, blocks)) < 0.8
    eye = np.repeat(np.eye(14)[..., None], blocks, -1)

    @jax.jit
    def run(eye, *readings):
        root, found = None, []
        for batch in batches:
            root, _ = gaussian.narrow(root, *(x[batch] for x in readings))
            assert isinstance(root, gaussian.Reflected) == (batch.stop < 7)
            by_column = jax.vmap(gaussian.moved, (None, 0), 1)(root, eye)
            found.append(jnp.stack([gaussian.loaded(eye, root), by_column]))
        return found

    for batch, roots in zip(batches, run(eye, forms, noise, seen, seen), strict=True):
        scaled = (forms * (seen / noise)[:, None])[: batch.stop]
        exact = np.linalg.inv(np.eye(14) + np.einsum("fib,fjb->bij", scaled, scaled))
        for root in roots:
            np.testing.assert_allclose(np.einsum("ikb,jkb->bij", root, root), exact, atol=2e-6)


def test_a_plate_of_large_blocks_read_at_two_sites():
    rng = np.random.default_rng(0)
    transition = rng.normal(size=(5, 5)) / 3

    def step(params, x, inputs):
        x = sample("x", dist.Normal(x @ transition, 0.5))
        sample("y", dist.Normal(x[:, :2], 0.3))
        sample("w", dist.Normal(x.sum(1), 0.3))
        return x

    data = {"y": rng.normal(size=(2, 2, 2)), "w": [[0.5, np.nan], [1.0, -1.0]]}
    assert_matches_dense_gaussian(smcgpu.Model(lambda params: jnp.zeros((2, 5)), step), data)


def test_compressing_keeps_the_smallest_variance_however_the_rows_are_conditioned():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(24, 12)))[0].T
    # With 2 below the diagonal no pivot is small, but one direction's variance is 1e-7.
    rows = np.float32([(np.eye(12) + lag * np.eye(12, k=-1)) @ basis for lag in (0.5, 2.0, 0.0)])
    rows[2, 5] = rows[2, 4]
    one = jax.jit(lambda rows: compress(rows[..., None], None)[..., 0])
    exact = np.linalg.svd(np.float64(rows), compute_uv=False)
    for found in ([*map(one, rows)], jax.vmap(one)(rows)):
        found = np.float64(found)
        np.testing.assert_allclose(found.mT @ found, rows @ rows.mT, atol=3e-6)
        np.testing.assert_allclose(np.linalg.svd(found, compute_uv=False), exact, atol=1e-6)
    if jax.__version_info__ >= (0, 12):  # earlier versions leave the choice of platform as a branch
        program = jax.export.export(one, platforms=["cuda"])(rows[0]).mlir_module()
        assert "stablehlo.while" not in program
        assert "stablehlo.case" not in program


def lagged(params, lags, inputs):
    x = sample("x", dist.Normal(params["weights"] @ lags, 1.0))
    sample("y", dist.Normal(x, params["sd"]))
    return jnp.concatenate([x[None], lags[:-1]])


@pytest.mark.parametrize(("order", "sd"), [(5, 0.5), (5, 0.0), (12, 0.5)])
def test_gradients_are_exact_for_a_singular_state(order, sd):
    model, y = (
        smcgpu.Model(lambda params: jnp.zeros(order), lagged),
        np.random.default_rng(0).normal(size=20),
    )
    weights, first = 0.4 * (-0.7) ** np.arange(order), np.eye(order)[:1]

    def exact(weights):
        transition = np.vstack([weights, np.eye(order)[:-1]])
        return kalman(
            y[:, None],
            transition,
            first.T @ first,
            first,
            np.array([[sd**2]]),
            np.zeros(order),
            np.zeros((order, order)),
        )[0]

    value, slope = jax.value_and_grad(
        lambda w: smcgpu.log_density(model, {"y": y}, {"weights": w, "sd": sd})
    )(weights)
    np.testing.assert_allclose(value, exact(weights), rtol=1e-5)
    expected = [
        (exact(weights + 1e-6 * e) - exact(weights - 1e-6 * e)) / 2e-6 for e in np.eye(order)
    ]
    np.testing.assert_allclose(slope, expected, rtol=1e-3, atol=1e-3)


def test_second_derivatives_raise_rather_than_mislead():
    with pytest.raises(TypeError, match="Second derivatives"):
        jax.hessian(lambda sd: smcgpu.log_density(WALK, WALK_DATA, {"sd": sd}))(1.0)


def test_independent_series_stay_apart():
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x @ np.array([[1.0, 0.0], [1.0, 1.0]]), params["sd"][:, None]))
        sample("y", dist.Normal(x[:, 0], 1.0))
        numpyro.deterministic("total", x.sum())
        return x

    rng, count = np.random.default_rng(0), 1000
    model, params = (
        smcgpu.Model(lambda params: jnp.zeros((count, 2)), step),
        {"sd": rng.uniform(0.2, 1, count)},
    )
    data = {"y": np.where(rng.uniform(size=(5, count)) < 0.2, np.nan, rng.normal(size=(5, count)))}
    plan, eye = smcgpu.explain(model, data, params), np.eye(2)
    assert plan.exact
    assert plan.shared_bytes == count * (2 + 4) * 4
    exact = [
        kalman(
            y[:, None],
            np.triu(np.ones((2, 2))),
            sd**2 * eye,
            eye[:1],
            np.eye(1),
            np.zeros(2),
            0 * eye,
        )
        for y, sd in zip(data["y"].T, params["sd"], strict=True)
    ]
    result = smcgpu.filter(KEY, model, data, params, particles=10)
    np.testing.assert_allclose(result.log_evidence, sum(each[0] for each in exact), rtol=1e-6)
    np.testing.assert_allclose(result.mean[-1], [each[1][-1] for each in exact], atol=1e-4)


def test_a_long_vector_of_readings_is_not_unrolled():
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x, 1.0))
        sample("y", dist.Normal(x, 1.0).expand([params["size"]]))
        return x

    def length(size):
        data = {"y": np.ones((2, size))}
        return len(
            str(
                jax.make_jaxpr(lambda: smcgpu.log_density(model, data, {"size": size}))()
            ).splitlines()
        )

    model = smcgpu.Model(WALK.init, step)
    assert length(2000) < 1.1 * length(50)
    assert_matches_dense_gaussian(
        model, {"y": np.random.default_rng(0).normal(size=(2, 50))}, {"size": 50}
    )


@pytest.mark.parametrize(
    ("size", "sd", "reason"), [(500, False, "too large"), (30, True, "its own covariance")]
)
def test_a_block_too_large_is_drawn_with_the_reason(size, sd, reason):
    def step(params, x, inputs):
        x = sample(
            "x", dist.Normal(x.mean(), sample("sd", dist.Uniform()) if sd else 1.0).expand([size])
        )
        sample("y", dist.Normal(x[0], 1.0))
        return x + jnp.roll(x, 1)

    assert (
        reason
        in smcgpu.explain(smcgpu.Model(lambda params: jnp.zeros(size), step), WALK_DATA).reasons[
            "x"
        ]
    )


def test_a_reading_with_no_noise_agrees_or_is_impossible():
    def step(params, x, inputs):
        sample("y", dist.Normal(1.7 * x, 0.0))
        return x

    model = smcgpu.Model(lambda params: sample("x", dist.Normal()), step)
    np.testing.assert_allclose(
        smcgpu.log_density(model, {"y": [1.0, 1.0]}), stats.norm(0, 1.7).logpdf(1), rtol=1e-6
    )
    assert smcgpu.log_density(model, {"y": [1.0, 1.1]}) == -np.inf


def test_a_log_normal_reading_is_a_normal_one_of_the_logarithm():
    def step(params, x, inputs):
        sample("y", dist.LogNormal(x := sample("x", dist.Normal(x, 1.0)), 1.0))
        return x

    model = smcgpu.Model(WALK.init, step)
    np.testing.assert_allclose(
        smcgpu.log_density(model, {"y": np.exp([1, 2, 3])}), -5.231598 - 6, rtol=1e-6
    )
    assert smcgpu.log_density(model, {"y": [-1.0]}) == -np.inf


def test_only_the_elements_that_are_used_are_drawn():
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x, 1.0))
        sample("y", dist.Normal(jnp.arctan(x)[0] + x[1], 1.0))
        return x

    model = smcgpu.Model(lambda params: jnp.zeros(2), step)
    assert drawn_sites(model, WALK_DATA) == {"x": "partly marginalised"}
    grid = np.linspace(-8, 8, 2001)
    exact = np.trapezoid(stats.norm.pdf(grid) * stats.norm(np.arctan(grid), 2**0.5).pdf(1), grid)
    assert_evidence(replicates(model, {"y": [1.0]}, delay=True).log_evidence, np.log(exact))


def test_observations_go_before_draws_whatever_the_order_written():
    def step(params, state, inputs):
        x = sample("x", dist.Normal(state[0], 1.0))
        wave = jnp.sin(x)
        sample("y", dist.Normal(x, 1.0))
        return x, wave

    result = replicates(smcgpu.Model(lambda params: (0.0, 0.0), step), {"y": [1.0]}, delay=True)
    np.testing.assert_allclose(result.log_evidence, stats.norm(0, 2**0.5).logpdf(1), rtol=1e-6)
    assert_mean(result.mean[1], np.sin(0.5) * np.exp(-0.25))


def test_in_a_product_the_static_parameter_is_kept():
    def step(params, x, inputs):
        return walk_step(params, params["memory"] * x, inputs)

    model = smcgpu.Model(
        lambda params: 1.0, step, lambda: {"memory": sample("memory", dist.Normal(0.5, 0.3))}
    )
    assert drawn_sites(model, WALK_DATA) == {"x": "sampled"}
    grid, one = np.linspace(-1.5, 2.5, 401), np.eye(1)
    likelihood = np.exp(
        [
            kalman(WALK_DATA["y"][:, None], a * one, one, one, one, np.ones(1), 0 * one)[0]
            for a in grid
        ]
    )
    joint = likelihood * stats.norm(0.5, 0.3).pdf(grid)
    result = replicates(model, WALK_DATA, delay=True, particles=20_000)
    assert_evidence(result.log_evidence, np.log(np.trapezoid(joint, grid)))
    assert_mean(result.draws["memory"].mean(-1), joint @ grid / joint.sum())


def test_a_multiple_of_a_drawn_value_is_not_drawn_again():
    def step(params, state, inputs):
        x = walk_step(params, 0.0, inputs)
        return {"a": x, "b": 1.7 * x, "gap": abs(1.7 * abs(state["a"]) - abs(state["b"]))}

    result = smcgpu.filter(
        KEY, smcgpu.Model(lambda params: {"a": 0.0, "b": 0.0, "gap": 0.0}, step), WALK_DATA
    )
    assert result.particles["gap"].max() < 1e-5


def test_deterministic_sites_are_exact_where_linear_and_force_nothing():
    def step(params, x, inputs):
        following = walk_step(params, x, inputs)
        numpyro.deterministic("change", 2 * (following - x))
        numpyro.deterministic("square", sample("again", dist.Normal(following, 1.0)) ** 2)
        return following

    model = smcgpu.Model(WALK.init, step)
    assert drawn_sites(model, WALK_DATA) == {}
    result = replicates(model, WALK_DATA, delay=True)
    np.testing.assert_allclose(result.log_evidence, -5.231598, rtol=1e-6)
    np.testing.assert_allclose(
        [result.site_mean["change"][0, 1], result.site_var["change"][0, 1]], [1.2, 2.4], rtol=1e-5
    )
    assert_mean(result.site_mean["square"][:, 1], 1.4**2 + 1.6)


@pytest.mark.parametrize(
    "covariance", [[[1.0, 2.0], [2.0, 1.0]], [[0.0, 1.0], [1.0, 1.0]], [[1.0, 0.5], [0.0, 1.0]]]
)
def test_a_matrix_that_is_no_covariance_is_refused(covariance):
    model = observing(lambda params: dist.MultivariateNormal(0.0, jnp.array(covariance)))
    with pytest.raises(smcgpu.InferenceError, match="semidefinite"):
        smcgpu.filter(KEY, model, {"y": [[0.0, 0.0]]})


@pytest.mark.parametrize("bad", [{"sd": -1.0, "memory": 1.0}, {"sd": 1.0, "memory": np.nan}])
def test_a_bad_parameter_of_a_marginalised_site_is_named(bad):
    model = smcgpu.Model(
        lambda p: sample("first", dist.Normal()), lambda p, x, i: walk_step(p, p["memory"] * x, i)
    )
    with pytest.raises(smcgpu.InferenceError, match=r"row 0.*'x'.*invalid"):
        smcgpu.filter(KEY, model, WALK_DATA, bad)


def test_a_random_start_that_the_step_overwrites_is_not_drawn():
    def step(params, x, inputs):
        sample("y", dist.Normal(x.sum(), 1.0))
        return jnp.stack([0.0, x[0]])

    model = smcgpu.Model(lambda params: sample("first", dist.Normal(jnp.zeros(2), 1.0)), step)
    assert_matches_dense_gaussian(model, WALK_DATA)


def test_an_exact_plan_in_float64(float64):
    found = smcgpu.log_density(nile.plain, NILE, {"sd_level": 38, "sd_flow": 123})
    one = np.eye(1)
    exact = kalman(
        NILE["flow"][:, None], one, 38**2 * one, one, 123**2 * one, np.array([1000.0]), 300**2 * one
    )
    np.testing.assert_allclose(found, exact[0], rtol=1e-13)


def test_a_long_delay_line_is_planned_without_stepping_along_it():
    def step(params, past, inputs):
        return jnp.roll(past, 1).at[0].set(walk_step(params, past[0], inputs))

    assert smcgpu.explain(smcgpu.Model(lambda params: jnp.zeros(100), step), WALK_DATA).exact
    assert (
        "too large"
        in smcgpu.explain(smcgpu.Model(lambda params: jnp.zeros(100_000), step), WALK_DATA).reasons[
            "x"
        ]
    )


@pytest.mark.parametrize("rank", [3, 12])
def test_a_large_covariance_may_be_singular_and_is_factorised_once(rank):
    factor = np.random.default_rng(0).normal(size=(12, rank))

    def step(params, x, inputs):
        x = sample("x", dist.MultivariateNormal(0.5 * x, params["covariance"], validate_args=False))
        sample("y", dist.Normal(x.sum(), 1.0))
        return x

    model, params = (
        smcgpu.Model(lambda params: jnp.zeros(12), step),
        {"covariance": factor @ factor.T},
    )
    assert_matches_dense_gaussian(model, WALK_DATA, params)
    operations = trace(lambda: smcgpu.log_density(model, WALK_DATA, params))[0].operations
    (rows,) = (operation for operation in operations if operation.name == "scan")
    outside = [each for op in operations if op is not rows for each in (op, *op.nested())]
    assert "cholesky" in {operation.name for operation in outside}
    assert "cholesky" not in {operation.name for operation in rows.nested()}
