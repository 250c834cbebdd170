"""Slots, the Chinese restaurant process and random functions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import ChineseRestaurant, InferenceError, RandomFunction, Slots
from tests.support import KEY, assert_distributed, assert_mean, memoryless


@pytest.mark.parametrize("seed", range(3))
def test_slots_hold_what_a_list_would(seed):
    rng, slots, plain = np.random.default_rng(seed), Slots.empty("things", 12, 0), []
    for item in range(1, 40):
        wanted = len(plain) < 12 and rng.random() < 0.7
        slots, plain = slots.add(item, wanted), plain + [item] * wanted
        divisor = int(rng.integers(3, 9))
        slots = slots.remove(slots.items % divisor == 0)
        plain = [each for each in plain if each % divisor]
        assert sorted(slots.items[slots.used].tolist()) == plain
        assert slots.count == len(plain)


def test_overflow_names_the_row_and_the_capacity():
    model = smcgpu.Model(
        lambda params: Slots.empty("birds", 3, 0.0),
        lambda params, birds, inputs: birds.add(numpyro.sample("weight", dist.Normal())),
    )
    assert smcgpu.simulate(KEY, model, steps=3).states.used[0, -1].all()
    with pytest.raises(InferenceError, match=r"row 3.*capacity of 'birds', which is 3"):
        smcgpu.simulate(KEY, model, steps=5)


@pytest.mark.parametrize("discount", [0.0, 0.4])
def test_a_restaurant_opens_the_expected_number_of_tables(discount):
    model = smcgpu.Model(
        lambda params: ChineseRestaurant.empty("tables", 10),
        lambda params, seating, inputs: seating.seat("table", 1.5, discount)[1],
    )
    tables = smcgpu.simulate(KEY, model, steps=10, draws=20_000).states.tables
    expected = [1.0]
    for seated in range(1, 10):
        expected.append(expected[-1] + (1.5 + discount * expected[-1]) / (1.5 + seated))
    assert_mean(tables.count, expected)
    np.testing.assert_array_equal(tables.items[:, -1].sum(-1), 10)


def test_a_random_function_remembers_its_values_from_row_to_row():
    def step(params, field, inputs):
        for name, place in (("fixed", 10**9), ("moving", inputs["t"])):
            numpyro.deterministic(name, field.branch(1, 2).draw(dist.Gamma(2.0), place))
        numpyro.deterministic("sibling", field.branch(2, 1).draw(dist.Gamma(2.0), 10**9))
        return field

    model = smcgpu.Model(lambda params: RandomFunction.new(), step)
    sites = smcgpu.simulate(KEY, model, steps=2, draws=50_000).sites
    np.testing.assert_array_equal(sites["fixed"][:, 0], sites["fixed"][:, 1])
    columns = np.column_stack([sites["fixed"][:, 0], sites["sibling"][:, 0], sites["moving"]])
    assert_distributed(columns, stats.gamma(2.0))
    assert abs(np.corrcoef(columns.T) - np.eye(4)).max() < 5 / 50_000**0.5


@pytest.mark.devices  # with four threads, XLA fuses the longest chains of hashes
def test_an_endless_stick_breaking_prior_costs_one_key():
    def body(params, inputs):
        sticks = RandomFunction.new()

        def pick(name):
            def passes(at):
                return at[0] + 1, numpyro.sample(
                    name, dist.Bernoulli(sticks.draw(dist.Beta(1.0, 3.0), at[0]))
                )

            return jax.lax.while_loop(lambda at: at[1] == 0, passes, (0, 0))[0]

        return jnp.where(pick("first") == pick("second"), 1.0, 0.0)

    assert_mean(smcgpu.simulate(KEY, memoryless(body), steps=1, draws=50_000).states[:, 0], 1 / 4)
