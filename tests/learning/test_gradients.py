"""The gradient of the evidence where the model jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.scipy import special
from scipy import stats

import smcgpu
from tests.support import KEY, assert_mean, memoryless


def slopes(model, rows=1, **options):
    def evidence(a, key):
        return smcgpu.filter(key, model, {"y": [1] * rows}, {"a": a}, **options).log_evidence

    return jax.jit(jax.vmap(jax.grad(evidence), (None, 0)))(0.3, jax.random.split(KEY, 100))


def read(high):
    numpyro.sample("y", dist.Bernoulli(jnp.where(high, 0.9, 0.2)))


EXACT = 0.7 * stats.norm.pdf(0.3) / (0.2 + 0.7 * stats.norm.cdf(0.3))


@pytest.mark.parametrize("delay", [True, False])
@pytest.mark.parametrize("is_high", [lambda x: x > 0, lambda x: jnp.floor(x).astype(int) >= 0])
def test_a_threshold_on_a_real_draw_counts(is_high, delay):
    model = memoryless(lambda p, _: read(is_high(numpyro.sample("x", dist.Normal(p["a"], 1.0)))))
    assert_mean(slopes(model, delay=delay), EXACT)


def rank_against_zero(x):
    return jnp.argsort(jnp.stack([x, 0.0]))[0]


# Each is 1 where x > 0 and 0 where x < 0.
INDICATORS = {
    "digitize": lambda x: jnp.digitize(x, jnp.zeros(1)),
    "argsort": rank_against_zero,
    "top_k": lambda x: lax.top_k(jnp.stack([0.0, x]), 1)[1][0],
    "sort_payload": lambda x: lax.sort_key_val(jnp.stack([x, 0.0]), jnp.array([0.0, 1.0]))[1][0],
    "signbit": lambda x: 1 - jnp.signbit(x),
    "censored_equality": lambda x: jax.nn.relu(x) != 0,
    "branch_cut": lambda x: jnp.arctan2(1e-4 * x, -1.0) / (2 * np.pi) + 0.5,
    "arctan_of_ratio": lambda x: jnp.arctan(1e4 / x) / np.pi + 0.5,
    "complex": lambda x: jnp.fft.fft(x[None])[0].real > 0,
    "while_test": lambda x: lax.while_loop(lambda n: (n < 1) & (x > 0), lambda n: n + 1, 0),
    "small_step": lambda x: 1e9 * jnp.where(x > 0, 1e-9, 0.0),
}
QUICK_INDICATORS = ("digitize", "argsort")


def build_indicator_model(name, shift_after_draw=False):
    def observe(params, inputs):
        if shift_after_draw:
            x = params["a"] + numpyro.sample("x", dist.Normal())
        else:
            x = numpyro.sample("x", dist.Normal(params["a"], 1.0))
        numpyro.sample("y", dist.Normal(3.0 * INDICATORS[name](x)))

    return memoryless(observe)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_INDICATORS else pytest.mark.slow) for n in INDICATORS],
)
def test_gradient_includes_the_jump_of_an_unlisted_primitive(name):
    def compute_evidence(a, key):
        return smcgpu.filter(key, build_indicator_model(name), {"y": [3.0]}, {"a": a}).log_evidence

    keys = jax.random.split(KEY, 100)
    gradients = jax.jit(jax.vmap(jax.grad(compute_evidence), (None, 0)))(0.0, keys)
    above, below = stats.norm.pdf([0, 3])
    expected = stats.norm.pdf(0) * (above - below) / ((above + below) / 2)  # 0.780
    assert_mean(gradients, expected, given_to=1e-3)


def trace_gradient(model):
    def compute_evidence(a):
        return smcgpu.filter(KEY, model, {"y": [1.0]}, {"a": a}).log_evidence

    return jax.eval_shape(jax.grad(compute_evidence), 0.0)


@pytest.mark.parametrize("name", INDICATORS)
def test_gradient_raises_if_a_parameter_moves_the_jump_of_an_unlisted_primitive(name):
    with pytest.raises(TypeError, match="no gradient here"):
        trace_gradient(build_indicator_model(name, shift_after_draw=True))


def test_gradient_raises_if_a_parameter_moves_a_jump_through_a_marginalized_plate():
    def observe(params, inputs):
        x = numpyro.sample("x", dist.Laplace())
        with numpyro.plate("units", 20):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.sample("v", dist.Normal(1.0 * (x + params["a"] * z > 0)), obs=jnp.ones(20))
        numpyro.sample("y", dist.Normal())

    with pytest.raises(TypeError, match="no gradient here"):
        trace_gradient(memoryless(observe))


def test_continuous_library_functions_are_not_taken_for_jumps():
    def observe(params, inputs):
        x = params["a"] + numpyro.sample("x", dist.Laplace(jnp.zeros(3)).to_event(1))
        matrix = jnp.outer(x, x) + jnp.eye(3)
        terms = [
            *(jnp.sort(x), lax.top_k(x, 2)[0], x.at[0].set(1.0), x.at[1].add(x[0]), jnp.cumsum(x)),
            *(jax.nn.softmax(x), jax.nn.softplus(x), jax.nn.gelu(x), jax.nn.elu(x)),
            *(special.logsumexp(x), special.expit(x), special.log_ndtr(x), special.gammaln(x * x)),
            *(jnp.clip(x, -1, 1), jnp.std(x), jnp.linalg.norm(x), jnp.convolve(x, x), x**2.0),
            *(jnp.linalg.solve(matrix, x), jnp.linalg.cholesky(matrix), jnp.diagonal(matrix)),
            *(jnp.linalg.slogdet(matrix)[1], jnp.fft.fft(x).real, jnp.arctan2(x, 1.0)),
            *(jnp.hypot(x, 1.0), jnp.nanmean(x), jnp.nan_to_num(x)),
        ]
        numpyro.sample("y", dist.Normal(sum(map(jnp.sum, terms))))

    assert trace_gradient(memoryless(observe)).shape == ()


def test_a_threshold_on_an_earlier_rows_draw_counts():
    def step(params, x, inputs):
        read(x > 0)
        return numpyro.sample("x", dist.Normal(params["a"], 1.0))

    assert_mean(slopes(smcgpu.Model(lambda params: 1.0, step), rows=2, delay=False), EXACT)


def high_after_a_long_scan(a):
    def flip(high, _):
        return numpyro.sample("x", dist.Normal(a, 1.0)) > 0, None

    return lax.scan(flip, False, length=70)[0]


def high_in_plain_code(wrap):
    return lambda a: wrap(lambda x: jnp.sinh(x) > 0)(numpyro.sample("x", dist.Normal(a, 1.0)))


def in_a_loop(test):
    return lambda x: lax.fori_loop(0, 70, lambda _, s: (s[0], test(s[0])), (x, False))[1]


@pytest.mark.parametrize(
    "is_high",
    [high_after_a_long_scan, high_in_plain_code(in_a_loop), high_in_plain_code(jax.checkpoint)],
)
def test_a_threshold_inside_a_loop_or_a_call_counts(is_high):
    assert_mean(slopes(memoryless(lambda params, _: read(is_high(params["a"])))), EXACT)


@pytest.mark.parametrize(
    ("reading", "density"),
    [
        (lambda x: dist.Uniform(x, x + 2), lambda x: stats.uniform.pdf(1, x, 2)),
        (lambda x: dist.TruncatedNormal(low=x), lambda x: stats.truncnorm.pdf(1, x, np.inf)),
    ],
)
def test_the_edge_of_an_observations_support_counts(reading, density):
    def body(params, inputs):
        numpyro.sample("y", reading(numpyro.sample("x", dist.Normal(params["a"], 1.0))))

    x = np.linspace(-8, 8, 40_001)
    masses = stats.norm.pdf(x, 0.3) * density(x)
    assert_mean(slopes(memoryless(body)), masses @ (x - 0.3) / masses.sum())


@pytest.mark.parametrize(
    "is_high",
    [
        lambda a: numpyro.sample("x", dist.Normal()) > a,
        lambda a: numpyro.sample("x", dist.Uniform(a - 1, a + 1)) > 0,
        lambda a: in_a_loop(lambda x: jnp.sinh(x) > a)(numpyro.sample("x", dist.Normal())),
    ],
)
def test_a_jump_that_the_parameter_itself_moves_has_no_gradient(is_high):
    with pytest.raises(TypeError, match="no gradient here"):
        slopes(memoryless(lambda params, _: read(is_high(params["a"]))))


@pytest.mark.parametrize("bend", [jax.nn.elu, jax.nn.leaky_relu, jax.nn.relu])
def test_a_bend_is_no_jump(bend):
    def body(params, inputs):
        numpyro.sample("y", dist.Normal(bend(params["a"] + numpyro.sample("x", dist.Normal()))))

    x = np.linspace(-8, 8, 4001)
    masses = stats.norm.pdf(x, 0.3) * stats.norm.pdf(1, np.asarray(bend(x)))
    assert_mean(slopes(memoryless(body)), masses @ (x - 0.3) / masses.sum())
