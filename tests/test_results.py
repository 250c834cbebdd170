"""Results as tables, trees, files and plots."""

import pickle

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import smcgpu
from smcgpu.models import nile
from tests.support import KEY, NILE, THETA, WALK, WALK_DATA

FLOWS, SDS = (
    pd.DataFrame(NILE, pd.RangeIndex(1871, 1971, name="year")),
    {"sd_level": 38.0, "sd_flow": 123.0},
)


def test_arviz_summarises_a_saved_posterior_rightly(tmp_path):
    result = smcgpu.pmmh(KEY, THETA, {"y": [2.0]})
    result.save(tmp_path / "a.nc")
    theirs = (
        arviz.summary(arviz.from_netcdf(tmp_path / "a.nc"), round_to=6).loc["theta"].astype(float)
    )
    ours = result.summary().loc["theta"]
    np.testing.assert_allclose(theirs[["mean", "sd"]], ours[["mean", "sd"]], 1e-3)
    assert abs(theirs["mean"] - 2 / 3) < 4.5 * theirs["mcse_mean"]
    assert result.to_pandas().loc[(3, 7), "theta"] == result.draws["theta"][3, 7]
    assert list(result.plots()) == ["posterior"]


def test_the_users_labels_reach_tables_trees_and_forecasts():
    result = smcgpu.filter(KEY, nile.plain, FLOWS, SDS, predict=True)
    last = result.to_pandas().loc[1970]
    np.testing.assert_allclose(last[["level_mean", "level_sd"]], [799.0574, 63.3043], 1e-5)
    assert result.to_xarray()["estimates/flow_mean"].sel(year=1970) == last["flow_mean"]
    assert "last level: 799.06 ± 63.304" in repr(result)
    future = smcgpu.forecast(KEY, nile.plain, pickle.loads(pickle.dumps(result)), steps=2)
    assert list(future.to_pandas().index) == [1971, 1972]
    paths = smcgpu.smooth(KEY, nile.plain, FLOWS, SDS, draws=5).to_xarray()
    assert paths["posterior/level"].sizes == {"chain": 1, "draw": 5, "year": 100}
    assert result.plot(FLOWS)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("index", "following"),
    [
        (pd.date_range("2024-01-31", periods=3, freq="ME", tz="Asia/Tokyo"), "2024-04-30"),
        (pd.period_range("2024Q1", periods=3, freq="Q"), "2024Q4"),
        (pd.Index([0.5, 1.0, 1.5], name="draw"), "2.0"),
        (pd.Index(["a", "b", "c"]), "3"),
    ],
)
def test_any_index_can_be_saved_and_plotted(index, following, tmp_path):
    data = pd.DataFrame(WALK_DATA, index)
    result = smcgpu.filter(KEY, WALK, data)
    result.save(tmp_path / "a.nc")
    with xr.open_datatree(tmp_path / "a.nc") as tree:
        np.testing.assert_allclose(tree["estimates/state_mean"], [0.5, 1.4, 2.384615], 1e-5)
        assert tree.attrs["format_version"] == 1
    future = smcgpu.forecast(KEY, WALK, result, steps=1)
    assert str(future.to_pandas().index[0]).startswith(following)
    assert future.plot(data)._repr_png_()


def test_names_that_netcdf_or_mathtext_would_misread_are_kept_apart(tmp_path):
    def program():
        for name in ("a/b", "a.b", "draw", "$\\bad{$"):
            numpyro.sample(name, dist.Normal(len(name), 1e-3))

    result = smcgpu.infer(KEY, program, particles=50)
    result.save(tmp_path / "a.nc")
    with xr.open_datatree(tmp_path / "a.nc") as tree:
        assert sorted(round(float(x.mean())) for x in tree["posterior"].values()) == [3, 3, 4, 7]
    assert result.plot()._repr_png_()


def test_a_streams_row_is_a_table_and_a_batch_is_not():
    assert smcgpu.Stream(KEY, WALK).update({"y": 1.0}).to_pandas()[
        "state_mean"
    ].item() == pytest.approx(0.5)
    batch = jax.vmap(lambda key: smcgpu.filter(key, WALK, WALK_DATA))(jax.random.split(KEY, 2))
    with pytest.raises(smcgpu.ModelError, match="batch of results"):
        batch.to_pandas()
    assert len(jax.tree.map(lambda x: x[0], batch).to_pandas()) == 3
