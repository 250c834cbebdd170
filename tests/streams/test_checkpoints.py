"""A stream saved and loaded."""

import io
import json
import zipfile

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import smcgpu
from smcgpu import ModelError, Stream, archives
from smcgpu.models import coin, mixed, nile
from smcgpu.streams.stream import _FORMAT
from tests.support import HALVED, KEY, NILE, ROOT, WALK, walk_step

JUMPS = {"sd_level": 38.0, "sd_flow": 123.0, "p_jump": 0.05, "sd_jump": 250.0}
FLOWS = {"flow": np.tile(NILE["flow"], 3)}


def keyed_step(params, state, inputs):
    shift = state["field"].draw(dist.Normal(), inputs["t"] % 3)
    numpyro.sample("y", dist.Normal(shift, 3.0))
    return state


KEYED = smcgpu.Model(lambda params: {"field": smcgpu.RandomFunction.new().branch(1)}, keyed_step)


@pytest.mark.parametrize(
    ("model", "params", "data", "options"),
    [
        (nile.jumps, JUMPS, FLOWS, {"lag": 2, "quantiles": [0.5]}),
        (mixed.model, None, {"y_n": np.ones(9), "y_l": np.ones(9)}, {"resampler": "residual"}),
        (nile.plain, {"sd_flow": 123}, FLOWS, {"move": smcgpu.RandomWalk(rows=0), "delay": False}),
        (KEYED, None, {"y": np.ones(9)}, {}),
    ],
    ids=["lag", "vector", "history", "key"],
)
def test_a_loaded_stream_goes_on_bit_for_bit(model, params, data, options, tmp_path):
    stream = Stream(jax.random.key(5, impl="rbg"), model, params, particles=500, **options)
    stream.extend({name: column[:-5] for name, column in data.items()})
    stream.save(tmp_path / "run")
    loaded = Stream.load(str(tmp_path / "run"), model)
    assert (loaded.rows, loaded.log_evidence) == (stream.rows, stream.log_evidence)
    for row in range(-5, 0):
        ours, theirs = (s.update({n: x[row] for n, x in data.items()}) for s in (loaded, stream))
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, stream = tmp_path_factory.mktemp("saved") / "walk.ckpt", Stream(KEY, WALK, particles=20)
    stream.update({"y": 1.0})
    stream.save(path)
    return path


def test_the_first_format_opens():
    stream = Stream.load(ROOT / "tests/streams/version_1.ckpt", nile.plain)
    stream.extend({"flow": NILE["flow"][stream.rows :]})
    np.testing.assert_allclose(stream.log_evidence, -639.263174, rtol=1e-7)


def test_a_stream_with_no_rows_can_be_saved(tmp_path):
    Stream(KEY, WALK).save(tmp_path / "new")
    assert Stream.load(tmp_path / "new", WALK).update({"y": 1.0}).mean == pytest.approx(0.5)


def test_damage_is_refused_by_name_or_is_harmless(saved, tmp_path):
    whole, path, rng = saved.read_bytes(), tmp_path / "broken.ckpt", np.random.default_rng(0)
    content, refused = archives.read(saved, _FORMAT), 0
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        for at, bit in zip(
            rng.integers(len(whole), size=400), rng.integers(8, size=400), strict=True
        )
    ]
    for damaged in (b"", b"flow\n1120\n", whole[:-1], whole[: len(whole) // 2], *flipped):
        path.write_bytes(damaged)
        try:
            np.testing.assert_equal(archives.read(path, _FORMAT), content)
        except ModelError as error:
            refused += "broken.ckpt is damaged" in str(error)
    assert refused > 200


def rewritten(saved, path, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_newer_format_asks_for_an_upgrade(saved, tmp_path):
    def newer(name, content):
        return json.dumps(json.loads(content) | {"version": 3}) if "json" in name else content

    with pytest.raises(ModelError, match=r"version 3.*Upgrade"):
        Stream.load(rewritten(saved, tmp_path / "newer", newer), WALK)


def test_loading_runs_no_code_from_the_file(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.save(pickled := io.BytesIO(), np.array([Trap()]))
    path = rewritten(saved, tmp_path / "trap", lambda n, x: pickled.getvalue() if "npy" in n else x)
    with pytest.raises(ModelError, match="damaged"):
        Stream.load(path, WALK)
    assert not (tmp_path / "ran").exists()


def noisier(params, x, inputs):
    x = numpyro.sample("x", dist.Normal(x, 1.0))
    numpyro.sample("y", dist.Normal(x, 1.01))
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (coin.model, "state is"),
        (HALVED, "'step/x' in the second row differs"),
        (smcgpu.Model(WALK.init, noisier), "'step/y'"),
        (smcgpu.Model(WALK.init, lambda p, x, i: walk_step(p, x, i) + 1), "differs"),
    ],
)
def test_another_model_is_refused_by_name(saved, model, reason):
    with pytest.raises(ModelError, match=rf"walk.ckpt was saved from .*walk_step.*{reason}"):
        Stream.load(saved, model)


def test_the_same_model_written_again_is_accepted(saved):
    model = smcgpu.Model(lambda params: 0.0, lambda p, x, i: walk_step(p, x, i))
    assert Stream.load(saved, model).update({"y": 2.0}).mean == pytest.approx(1.4)


def test_code_must_be_given_again(tmp_path):
    def lookahead(params, x, inputs, data):
        return params["link"](x)

    stream = Stream(KEY, WALK, {"link": abs}, lookahead=lookahead, delay=False)
    stream.update({"y": 1.0})
    stream.save(tmp_path / "run")
    with pytest.raises(ModelError, match=r"\['lookahead', 'params'\]"):
        Stream.load(tmp_path / "run", WALK)
    loaded = Stream.load(tmp_path / "run", WALK, params={"link": abs}, lookahead=lookahead)
    assert loaded.update({"y": 2.0}).mean == stream.update({"y": 2.0}).mean


def test_the_other_precision_is_refused(saved, float64):
    with pytest.raises(ModelError, match="float32"):
        Stream.load(saved, WALK)


def test_a_save_that_fails_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (path := tmp_path / "run").write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        Stream.load(saved, WALK).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
