"""A stream switches to 64 bits at the first row that needs them."""

import numpy as np
import pytest
from scipy import stats

import smcgpu
from smcgpu import Stream
from tests.precision import cases
from tests.precision.cases import DRIFT, LARGE_OFFSET, ORDINARY, TINY_INCREMENT
from tests.support import KEY, assert_mean


@pytest.mark.parametrize("params", [LARGE_OFFSET, TINY_INCREMENT], ids=["offset", "increment"])
def test_updates_of_a_drifting_state_match_the_kalman_filter(params):
    series, stream = cases.simulate_drift(params, 1000), Stream(KEY, DRIFT, params, particles=1)
    for value in series:
        summary = stream.update({"y": value})
    evidence, mean, variance = cases.filter_drift(params, series)
    assert stream.precision == summary.precision == "float64"
    assert stream.precision_reason in repr(stream)
    np.testing.assert_allclose(stream.log_evidence, evidence, atol=0.01, rtol=0)
    np.testing.assert_allclose(summary.mean, mean, atol=0.01 * variance**0.5, rtol=0)


def test_promotion_midway_survives_save_and_load(tmp_path):
    jumps = np.where(np.arange(200) == 100, 2.0**30, 0.0)
    series = cases.simulate_drift(ORDINARY, 200, jumps)
    stream = Stream(KEY, DRIFT, ORDINARY, lag=2)
    stream.extend({"y": series[:100]}, {"jump": jumps[:100]})
    assert stream.precision == "float32"
    stream.update({"y": series[100]}, {"jump": jumps[100]})
    assert stream.precision == "float64"

    stream.save(tmp_path / "stream.ckpt")
    loaded = Stream.load(tmp_path / "stream.ckpt", DRIFT)
    assert loaded.precision_reason == stream.precision_reason
    for each in (stream, loaded):
        each.extend({"y": series[101:]}, {"jump": jumps[101:]})
    evidence, mean, _ = cases.filter_drift(ORDINARY, series, jumps)
    assert loaded.log_evidence == stream.log_evidence
    np.testing.assert_allclose(loaded.log_evidence, evidence, atol=1e-3, rtol=0)
    assert_mean(loaded.particles - mean, 0.0)
    future = smcgpu.forecast(KEY, DRIFT, loaded, steps=1, inputs={"jump": [0.0]})
    assert_mean(future.states[:, 0] - mean, ORDINARY["drift"])


def test_epoch_seconds_are_exact():
    stream = Stream(KEY, cases.ELAPSED)
    for time, reading in zip(cases.TIMES, cases.READINGS, strict=True):
        stream.update({"y": reading}, {"time": time})
    np.testing.assert_allclose(stream.log_evidence, cases.ELAPSED_EVIDENCE, rtol=1e-12)


def test_one_large_integer_input_promotes_the_stream():
    quantities = np.where(np.arange(100) == 91, 60_000, 2)
    stream = Stream(KEY, cases.PRODUCT, {"price": 50_000})
    precisions = [stream.update({"y": 1.0}, {"quantity": each}).precision for each in quantities]
    assert precisions == ["float32"] * 91 + ["float64"] * 9
    expected = stats.norm.logpdf(1.0, 50_000 * quantities / 1e9).sum()
    np.testing.assert_allclose(stream.log_evidence, expected, rtol=1e-6)
