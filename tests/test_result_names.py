"""No variable is lost from a table or a file because its name collides with another's."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import smcgpu
from smcgpu.results import groups, tables, trees
from tests.support import KEY, memoryless

NAMES = ["v", "v[0]", "v[1]", "v[0][0]", "other v[0]", "v_dim_0", "v_dim_0_", "v_mean", "v_"]
NAMES += ["a/b", "a.b", "a.b_", ".", "/", "row", "chain", "draw", "start"]


def test_sites_named_as_a_vector_and_its_element_are_both_in_the_table():
    def draw_sites(params, inputs):
        numpyro.sample("v", dist.Normal(jnp.array([1.0, 2.0])).to_event(1))
        numpyro.sample("v[0]", dist.Normal(7.0))
        numpyro.sample("y", dist.Normal())

    result = smcgpu.smooth(KEY, memoryless(draw_sites), {"y": [0.0]}, draws=2)
    means = result.to_pandas()[["v[0]_mean", "v[1]_mean", "other v[0]_mean"]]
    expected = np.column_stack([result.site_mean["v"], result.site_mean["v[0]"]])
    np.testing.assert_array_equal(means, expected)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dims", [(), (groups.ROW,)])
def test_every_element_reaches_each_table_and_file(seed, dims, tmp_path):
    generator = np.random.default_rng(seed)
    shapes = {name: (2,) * generator.integers(2) for name in generator.permutation(NAMES).tolist()}
    leading_shape = (1, 1, *[1] * len(dims))
    draws = {
        name: groups.Variable((*groups.SAMPLES, *dims), generator.random(leading_shape + shape))
        for name, shape in shapes.items()
    }
    expected = set(np.concatenate([x.values.ravel() for x in draws.values()]))
    contents = groups.Contents({"posterior": draws}, groups.estimated(draws), {})

    frame = tables.to_pandas(contents).reset_index()
    assert expected <= set(frame.to_numpy().ravel())
    assert expected == set(tables.summary(contents)["mean"])
    trees.save(trees.to_xarray(contents), tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as tree:
        for group in ("posterior", "estimates"):
            arrays = [x.to_numpy().ravel() for x in tree[group].data_vars.values()]
            assert expected <= set(np.concatenate(arrays))
        np.testing.assert_array_equal(tree["posterior"]["a.b"], draws["a.b"].values)


def test_leaves_with_one_path_name_and_equal_means_keep_their_own_sds():
    zeros = np.zeros(1)
    means, variances = {"a": {"b": zeros}, "a.b": zeros}, {"a": {"b": zeros + 4}, "a.b": zeros + 9}
    estimates = groups.estimates(means, variances, {}, groups.ROW)
    site = groups.estimates({"a.b": zeros}, {"a.b": zeros + 25}, {}, groups.ROW)
    frame = tables.to_pandas(groups.Contents({}, groups.joined(estimates, site, "site"), {}))
    expected = pd.Series({"a.b_sd": 2.0, "other a.b_sd": 3.0, "site a.b_sd": 5.0}, name=0)
    pd.testing.assert_series_equal(frame.filter(like="_sd").iloc[0], expected)
