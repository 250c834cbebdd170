"""Which device runs a call that names none."""

import types

import jax
import numpy as np
import pytest

import smcgpu
from smcgpu.inference import placement
from smcgpu.inference.placement import MIN_ACCELERATOR_WORK, select_device
from smcgpu.kernels.spreading import Spread
from tests.support import KEY, THETA, WALK, WALK_DATA, assert_mean

HOST = jax.devices("cpu")[0]


@pytest.fixture(autouse=True)
def _restore_the_threshold(_use_the_accelerator, monkeypatch):
    monkeypatch.setattr(placement, "MIN_ACCELERATOR_WORK", MIN_ACCELERATOR_WORK)


def test_only_narrow_calls_that_name_no_device_move_to_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    default = jax.devices()[0]
    assert select_device(MIN_ACCELERATOR_WORK / 2) == HOST
    assert select_device(MIN_ACCELERATOR_WORK) is None
    assert select_device(1, Spread(device=default)) == default
    assert select_device(1, Spread.over([default])) is None
    with jax.default_device(default):
        assert select_device(1) is None


def test_results_are_on_the_selected_device_and_not_committed_to_it():
    def run_filter(particle_count, **options):
        return smcgpu.filter(KEY, WALK, WALK_DATA, particles=particle_count, delay=False, **options)

    narrow, default = run_filter(100), jax.devices()[0]
    assert narrow.mean.devices() == {HOST}
    assert not narrow.mean.committed
    assert run_filter(10**5).mean.devices() == {default}
    named = run_filter(100, devices=1)
    assert named.mean.devices() == {default}
    np.testing.assert_allclose(named.mean[0], narrow.mean[0], rtol=1e-5)


@pytest.mark.devices
@pytest.mark.parametrize("is_long", [False, True])
def test_calls_chain_between_the_host_and_the_default_device(
    is_long, request, monkeypatch, tmp_path
):
    """The second CPU device stands for the host, and the default device for an accelerator."""
    default, host = jax.devices()[0], jax.devices("cpu")[1]
    if is_long:
        request.getfixturevalue("all_long")
    stand_in = types.SimpleNamespace(**vars(jax))
    stand_in.default_backend, stand_in.local_devices = lambda: "gpu", lambda backend: [host]
    monkeypatch.setattr(placement, "jax", stand_in)

    filtered = smcgpu.filter(KEY, WALK, WALK_DATA)
    assert filtered.mean.devices() == {host}
    future = smcgpu.forecast(KEY, WALK, filtered, steps=1, draws=10**5)
    assert future.states.devices() == {default}
    assert_mean(future.states[:, 0], filtered.mean[-1])

    fitted = smcgpu.fit(KEY, THETA, {"y": [2.0]}, start={"theta": 0.0})
    assert fitted.params["theta"].devices() == {host}
    np.testing.assert_allclose(fitted.params["theta"], 2, rtol=1e-3)

    stream = smcgpu.Stream(KEY, WALK)
    stream.extend({"y": WALK_DATA["y"][:2]})
    stream.save(tmp_path / "walk.ckpt")
    stream = smcgpu.Stream.load(tmp_path / "walk.ckpt", WALK)
    stream.update({"y": WALK_DATA["y"][2]})
    assert stream.particles.devices() == {host}
    np.testing.assert_allclose(stream.log_evidence, filtered.log_evidence, rtol=1e-6)
