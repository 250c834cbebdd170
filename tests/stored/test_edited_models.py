"""A checkpoint or a saved stream is continued only by the model that wrote it."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import ModelError, Stream
from smcgpu.compiler import trace_cache
from smcgpu.compiler.digests import Hasher
from smcgpu.models import nile
from tests.stored.cases import READINGS, SAVED_ROW_COUNT, init_zero, save_interrupted_call
from tests.support import KEY, NILE

ROW_COUNT = len(READINGS)


def create_seasonal_model(get_sds):
    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal(0.0, jnp.asarray(get_sds())[inputs["t"]]))
        return state

    return smcgpu.Model(init_zero, step)


def assert_evidence(model, sds):
    actual = smcgpu.filter(KEY, model, {"y": READINGS}).log_evidence
    expected = stats.norm(0, sds[:ROW_COUNT]).logpdf(READINGS).sum()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("name", [None, "run"])
def test_checkpoint_of_an_edited_model_is_not_resumed(name, tmp_path, row_counts):
    original, edited = np.linspace(1, 2, 365), np.linspace(3, 4, 365)
    model = create_seasonal_model(lambda: original)
    save_interrupted_call(lambda: assert_evidence(model, original), tmp_path, name)
    for sds, expected_row_count in [(edited, ROW_COUNT), (original, ROW_COUNT - SAVED_ROW_COUNT)]:
        row_counts.clear()
        with smcgpu.checkpointing(tmp_path, every=0, name=name):
            assert_evidence(create_seasonal_model(sds.copy), sds)
        assert sum(row_counts) == expected_row_count


@pytest.fixture
def simulate_upgrade(monkeypatch):
    """A function after which every program has another digest, as it may under a new JAX."""

    def change_digests():
        monkeypatch.setattr(trace_cache, "_entries", weakref.WeakValueDictionary())
        hash_graph = Hasher.hash_graph
        monkeypatch.setattr(Hasher, "hash_graph", lambda *xs: f"upgraded {hash_graph(*xs)}")

    return change_digests


def test_named_checkpoint_survives_an_upgrade_but_not_an_edit(
    tmp_path, row_counts, simulate_upgrade
):
    sds = np.linspace(1, 2, 365)
    model = create_seasonal_model(lambda: sds)
    save_interrupted_call(lambda: assert_evidence(model, sds), tmp_path, "run")
    simulate_upgrade()
    for sds[0], expected_row_count in [(9.0, ROW_COUNT), (1.0, ROW_COUNT - SAVED_ROW_COUNT)]:
        row_counts.clear()
        with smcgpu.checkpointing(tmp_path, name="run"):
            assert_evidence(model, sds)
        assert sum(row_counts) == expected_row_count


def flip_bit(content):
    index = content.index(b"NUMPY") + 128  # in the first array's data
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize("corrupt", [lambda x: b"", lambda x: x[: len(x) // 2], flip_bit])
def test_corrupt_checkpoint_is_computed_again(corrupt, tmp_path, row_counts):
    sds = np.linspace(1, 2, 365)
    model = create_seasonal_model(lambda: sds)
    save_interrupted_call(lambda: assert_evidence(model, sds), tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    (unrelated := path.with_name(f"{path.stem}-copy.ckpt")).write_text("notes")
    row_counts.clear()
    with smcgpu.checkpointing(tmp_path, name="walk"):
        assert_evidence(model, sds)
    assert sum(row_counts) == ROW_COUNT
    assert list(tmp_path.iterdir()) == [unrelated]


def test_callback_that_reads_a_file_is_not_resumed(tmp_path, all_long):
    path, directory = tmp_path / "sds.txt", tmp_path / "checkpoints"
    result = jax.ShapeDtypeStruct((ROW_COUNT,), np.float32)
    model = create_seasonal_model(lambda: jax.pure_callback(lambda: np.loadtxt(path, "f4"), result))
    for sds in (np.ones(ROW_COUNT), np.full(ROW_COUNT, 2.0)):
        np.savetxt(path, sds)
        with smcgpu.checkpointing(directory, every=0), pytest.warns(RuntimeWarning, match="name="):
            assert_evidence(model, sds)


def create_jump_model(
    jump_sd=250.0, gain=1.0, first_late_row=500, has_output=False, to_scalar=jnp.asarray
):
    def step(params, level, inputs):
        jump = numpyro.sample("jump", dist.Bernoulli(0.02))
        mean = level + to_scalar(gain * inputs["rain"]) + 9.0 * (inputs["t"] >= first_late_row)
        level = numpyro.sample("level", dist.Normal(mean, jnp.where(jump, jump_sd, 10.0)))
        numpyro.sample("flow", dist.Normal(level, 125.0))
        if has_output:
            numpyro.deterministic("doubled", 2 * level)
        return level

    return smcgpu.Model(lambda params: numpyro.sample("first", dist.Normal(1000.0, 300.0)), step)


@pytest.fixture(scope="module")
def saved_stream(tmp_path_factory):
    stream = Stream(KEY, create_jump_model(), particles=100)
    stream.update({"flow": 1120.0}, {"rain": 0.0})
    stream.save(path := tmp_path_factory.mktemp("streams") / "jumps.ckpt")
    return path


@pytest.mark.parametrize("edit", [{"jump_sd": 2500.0}, {"gain": 100.0}, {"first_late_row": 501}])
def test_stream_of_an_edited_model_is_refused(saved_stream, edit):
    with pytest.raises(ModelError, match="different model"):
        Stream.load(saved_stream, create_jump_model(**edit))


@pytest.mark.parametrize("has_output", [False, True])
def test_stream_of_an_equal_model_loads(saved_stream, has_output):
    assert Stream.load(saved_stream, create_jump_model(has_output=has_output)).rows == 1


def test_stream_survives_an_upgrade_but_not_an_edit(saved_stream, simulate_upgrade):
    simulate_upgrade()
    assert Stream.load(saved_stream, create_jump_model()).rows == 1
    with pytest.raises(ModelError, match="different model"):
        Stream.load(saved_stream, create_jump_model(gain=100.0))


def test_rewritten_arithmetic_loads_on_request(saved_stream):
    model = create_jump_model(gain=np.ones(1), to_scalar=jnp.sum)
    with pytest.raises(ModelError, match="check_program=False"):
        Stream.load(saved_stream, model)
    assert Stream.load(saved_stream, model, check_program=False).rows == 1


def test_running_stream_does_not_mix_two_models():
    settings = {"gain": 1.0}

    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal(settings["gain"] * inputs["rain"], 1.0))
        return state

    stream = Stream(KEY, smcgpu.Model(init_zero, step), particles=1)
    stream.update({"y": 1.0}, {"rain": 1})
    settings["gain"] = 100.0
    with pytest.raises(ModelError, match="changed since the stream's first row"):
        stream.update({"y": 1.0}, {"rain": 0.5})  # a real input needs another program
    stream.update({"y": 1.0}, {"rain": 1})
    np.testing.assert_allclose(stream.log_evidence, 2 * stats.norm.logpdf(0), rtol=1e-6)


def test_stream_with_other_params_is_refused(tmp_path):
    params = {"sd_level": 38.0, "sd_flow": 123.0, "p_jump": 0.001, "sd_jump": 250.0}
    stream = Stream(KEY, nile.jumps, params, particles=100)
    stream.update({"flow": NILE["flow"][0]})
    stream.save(path := tmp_path / "nile.ckpt")
    assert Stream.load(path, nile.jumps, params=params | {"an_unused_entry": 1.0}).rows == 1
    with pytest.raises(ModelError, match="other params"):
        Stream.load(path, nile.jumps, params=params | {"sd_jump": 2500.0})
