"""A model gives the new answer after an edit of anything that it reads."""

import collections
import dataclasses
import enum
import functools
import importlib
import os
import pickle
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import smcgpu
from smcgpu import ModelError
from smcgpu.compiler import stages
from smcgpu.inference.identity import identify_model
from smcgpu.inference.problem import prepare
from smcgpu.models import nile
from tests.support import KEY, NILE, WALK, WALK_DATA, kalman

SD = 1.0
THIS_MODULE = sys.modules[__name__]


def create_model(get_sd):
    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal(0.0, get_sd()))
        return state

    return smcgpu.Model(lambda params: 0.0, step)


def assert_sd(model, sd, params=None):
    actual = smcgpu.filter(KEY, model, WALK_DATA, params).log_evidence
    np.testing.assert_allclose(actual, stats.norm(0, sd).logpdf(WALK_DATA["y"]).sum(), rtol=1e-5)


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one whenever a model is traced."""
    calls, trace = [], stages._Tracer.trace
    monkeypatch.setattr(stages._Tracer, "trace", lambda *xs: calls.append(None) or trace(*xs))
    return calls


# Each source returns a function that reads an sd of 1, and one that assigns another.
def create_global(get_sd=lambda: SD):
    return get_sd, functools.partial(setattr, THIS_MODULE, "SD")


def create_closure():
    sd = 1.0

    def set_sd(value):
        nonlocal sd
        sd = value

    return lambda: sd, set_sd


def create_item(container, key):
    return lambda: container[key], functools.partial(container.__setitem__, key)


def create_attribute(owner):
    owner.sd = 1.0
    return lambda: owner.sd, functools.partial(setattr, owner, "sd")


def create_default():
    def get_sd(*, sd=1.0):
        return sd

    return get_sd, functools.partial(get_sd.__kwdefaults__.__setitem__, "sd")


def create_code():
    def get_sd():
        return 1.0

    versions = {1.0: get_sd.__code__, 2.0: (lambda: 2.0).__code__}
    return get_sd, lambda sd: setattr(get_sd, "__code__", versions[sd])


def create_inherited_property():
    class Base:
        variance = 1.0

    class Derived(Base):
        sd = property(lambda self: self.variance**0.5)

    instance = Derived()
    return lambda: instance.sd, lambda sd: setattr(Base, "variance", sd**2)


def create_large_array():
    sds = np.ones(5000, np.float32)
    return lambda: jnp.asarray(sds)[4000], functools.partial(sds.__setitem__, 4000)


def create_converted_array(wrap):
    sds = np.ones(2)  # JAX converts float64, and caches the result
    return wrap(jax.jit(lambda: (jnp.full(2, 0.5) * sds).sum())), sds.fill


def call_in_scan(function):
    return lambda: jax.lax.scan(lambda *_: (function(), None), 0.0, length=400)[0]


def create_frame():
    frame = pd.DataFrame({"sd": [1.0, 3.0]})
    return lambda: frame["sd"].iloc[0], functools.partial(frame.loc.__setitem__, (0, "sd"))


def create_nested_records():
    class Unit(enum.Enum):
        METRE = 1.0

    settings = Settings(1.0)
    record = collections.namedtuple("Record", "settings unit")(settings, Unit.METRE)
    return lambda: record.settings.sd * record.unit.value, functools.partial(
        setattr, settings, "sd"
    )


def scan_global():
    return jax.lax.scan(add_global, 0.0, length=400)[0] / 400


def add_global(total, _):
    return total + SD, None


@dataclasses.dataclass(eq=False)
class Settings:
    sd: float


class Slotted:
    __slots__ = ("sd",)


class GlobalNormal(dist.Normal):
    def log_prob(self, value):
        return dist.Normal(0.0, SD).log_prob(value)


INSPECTED_SOURCES = {
    "global": create_global,
    "comprehension": lambda: create_global(lambda: next(SD for _ in range(1))),
    "jitted helper": lambda: create_global(jax.jit(lambda: SD)),
    "transformed helper": lambda: create_global(functools.partial(jax.grad(lambda x: SD * x), 0.0)),
    "scan body": lambda: create_global(scan_global),
    "closure": create_closure,
    "default": create_default,
    "code": create_code,
    "dict": lambda: create_item({"sd": 1.0}, "sd"),
    "list": lambda: create_item([3.0, 1.0], 1),
    "array": lambda: create_item(np.ones(3), 1),
    "large array": create_large_array,
    "array in jit": lambda: create_converted_array(lambda function: function),
    "array in jit in scan": lambda: create_converted_array(call_in_scan),
    "frame": create_frame,
    "namespace": lambda: create_attribute(types.SimpleNamespace()),
    "slot": lambda: create_attribute(Slotted()),
    "function attribute": lambda: create_attribute(lambda: None),
    "module attribute": lambda: create_attribute(types.ModuleType("settings")),
    "inherited property": create_inherited_property,
    "nested records": create_nested_records,
}


@pytest.mark.parametrize("source", INSPECTED_SOURCES)
def test_edit_is_detected_without_retracing_other_calls(source, traces, monkeypatch):
    monkeypatch.setattr(THIS_MODULE, "SD", 1.0)
    get_sd, set_sd = INSPECTED_SOURCES[source]()
    model = create_model(get_sd)
    for sd in (1.0, 2.0, 1.0):
        set_sd(sd)
        assert_sd(model, sd)
        traces.clear()
        assert_sd(model, sd)
        assert not traces


def read_local_import(path):
    import edited_settings

    return edited_settings.SD


def read_local_numpy(path):
    import numpy

    return numpy.loadtxt(path)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: float(path.read_text()),
        lambda path: np.loadtxt(str(path)),
        lambda path: pd.read_csv(str(path), header=None).iloc[0, 0],
        lambda path: float(os.environ["EDITED_SD"]),
        lambda path: globals()["SD"],
        lambda path: getattr(THIS_MODULE, "sd".upper()),
        read_local_import,
        read_local_numpy,
    ],
)
def test_edit_of_external_state_is_detected(read, tmp_path, monkeypatch, compilations):
    path = tmp_path / "sd.txt"
    argument = path if "read_text" in read.__code__.co_names else str(path)
    model = create_model(functools.partial(read, argument))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for sd in (1.0, 2.0):
        path.write_text(str(sd))
        (tmp_path / "edited_settings.py").write_text(f"SD = {sd}")
        importlib.invalidate_caches()
        sys.modules.pop("edited_settings", None)
        monkeypatch.setenv("EDITED_SD", str(sd))
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        assert_sd(model, sd)
    compilations.clear()
    assert_sd(model, 2.0)
    assert not compilations


def test_nile_follows_its_global(monkeypatch):
    def init(params):
        return numpyro.sample("first", dist.Normal(1000.0, 300.0))

    def step(params, level, inputs):
        level = numpyro.sample("level", dist.Normal(level, 38.0))
        numpyro.sample("flow", dist.Normal(level, SD))
        return level

    one = np.eye(1)
    for sd in (125.0, 500.0):
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        expected = kalman(
            NILE["flow"][:, None], one, 38**2 * one, one, sd**2 * one, [1000.0], 300**2 * one
        )[0]
        actual = smcgpu.filter(KEY, smcgpu.Model(init, step), NILE).log_evidence
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def step_with_settings(params, state, inputs):
    numpyro.sample("y", dist.Normal(0.0, params["settings"].sd))
    return state


def test_object_in_params_is_read_again():
    model, settings = smcgpu.Model(WALK.init, step_with_settings), Settings(1.0)
    for settings.sd in (1.0, 2.0):
        assert_sd(model, settings.sd, {"settings": settings})


def test_equal_objects_in_params_are_distinguished():
    @dataclasses.dataclass(frozen=True)
    class Partial:
        sd: float = dataclasses.field(compare=False)

    model = smcgpu.Model(WALK.init, step_with_settings)
    for sd in (1.0, 2.0):
        assert_sd(model, sd, {"settings": Partial(sd)})


def test_method_of_a_distribution_is_read_again(monkeypatch):
    model = smcgpu.Model(WALK.init, lambda p, x, i: 0 * numpyro.sample("y", GlobalNormal()))
    for sd in (1.0, 2.0):
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        assert_sd(model, sd)


def test_custom_derivative_is_read_again(monkeypatch):
    shift = jax.custom_jvp(lambda x: x)
    shift.defjvp(lambda xs, tangents: (xs[0], SD * tangents[0]))
    model = smcgpu.Model(
        WALK.init, lambda p, x, i: 0 * numpyro.sample("y", dist.Normal(shift(p["mean"])))
    )
    for sd in (1.0, 2.0):
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        slope = jax.grad(lambda x: smcgpu.filter(KEY, model, WALK_DATA, {"mean": x}).log_evidence)
        np.testing.assert_allclose(slope(0.0), sd * WALK_DATA["y"].sum(), rtol=1e-5)


def test_callbacks_with_equal_closures_are_not_shared():
    def create_callback_model(sds):
        result = jax.ShapeDtypeStruct((), np.float32)
        return create_model(lambda: jax.pure_callback(lambda: np.float32(sds[0]), result))

    first, second = [1.0], [1.0]
    models = list(map(create_callback_model, (first, second)))
    for model in models:
        assert_sd(model, 1.0)
    first[0] = 2.0
    assert_sd(models[1], 1.0)
    assert_sd(models[0], 2.0)


@pytest.mark.parametrize("wrap", [lambda function: function, lambda f: call_in_scan(jax.jit(f))])
def test_shared_program_does_not_alias_an_array(wrap):
    def create_lookup_model(sds):
        return create_model(wrap(lambda: jnp.max(sds)))

    first, second = np.ones((2, 5000), np.float32)
    models = list(map(create_lookup_model, (first, second)))
    assert identify_model(models[0]) == identify_model(models[1])
    first[:] = 2.0
    assert_sd(models[1], 1.0)


@pytest.mark.parametrize("guide", ["proposal", "lookahead"])
def test_guide_is_read_again(guide, monkeypatch):
    def create_guide(get_sd):
        if guide == "lookahead":
            return lambda p, x, i, data: dist.Normal(x, get_sd()).log_prob(data["y"])
        return lambda p, x, i, data: numpyro.sample("x", dist.Normal(data["y"], get_sd()))

    def get_plan(function):
        return prepare(WALK, None, data=WALK_DATA, delay=False, **{guide: function}).plan

    edited = create_guide(lambda: SD)
    before = get_plan(edited)
    monkeypatch.setattr(THIS_MODULE, "SD", 2.0)
    after = get_plan(edited)
    assert after is not before
    assert (
        after.stages.identity.program == get_plan(create_guide(lambda: 2.0)).stages.identity.program
    )


def test_program_of_infer_is_read_again(monkeypatch):
    def program(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), SD), obs=y)

    for sd in (1.0, 2.0):
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        actual = smcgpu.infer(KEY, program, (0.5,), particles=10).log_evidence
        np.testing.assert_allclose(actual, stats.norm(0, np.hypot(1, sd)).logpdf(0.5), rtol=1e-5)


def test_function_of_replicate_is_read_again(monkeypatch, compilations):
    model = create_model(lambda: SD)

    def compute_log_evidence(key):
        return smcgpu.filter(key, model, WALK_DATA).log_evidence

    keys = jax.random.split(KEY)
    for sd in (1.0, 2.0, 2.0):
        monkeypatch.setattr(THIS_MODULE, "SD", sd)
        compilations.clear()
        actual = smcgpu.replicate(compute_log_evidence, keys)
        np.testing.assert_allclose(actual, stats.norm(0, sd).logpdf(WALK_DATA["y"]).sum(), 1e-5)
    assert not compilations


@pytest.mark.slow
def test_support_of_a_fitted_site_is_read_again(monkeypatch):
    model = smcgpu.Model(
        WALK.init,
        lambda p, x, i: 0 * numpyro.sample("y", dist.Normal(p["mean"], 1.0)),
        lambda: {"mean": numpyro.sample("mean", dist.Uniform(0.0, 5 * SD))},
    )
    for scale, shift in ((1.0, 0.0), (2.0, 5.0)):  # the second maximum is above the first bound
        monkeypatch.setattr(THIS_MODULE, "SD", scale)
        result = smcgpu.fit(KEY, model, {"y": WALK_DATA["y"] + shift}, start={"mean": 1.0})
        np.testing.assert_allclose(result.params["mean"], WALK_DATA["y"].mean() + shift, rtol=1e-3)


def test_equal_models_share_compiled_code(compilations):
    assert_sd(create_model(lambda: 1.75), 1.75)
    compilations.clear()
    assert_sd(create_model(lambda: 1.5 + 0.25), 1.75)
    assert not compilations


def test_used_model_can_be_pickled():
    smcgpu.explain(nile.plain, NILE)
    assert pickle.loads(pickle.dumps(nile.plain)) == nile.plain


def store_draw(holder):
    holder.x = numpyro.sample("x", dist.Normal(holder.x, 1.0))
    return holder.x


def count_rows(holder):
    holder.x += 1
    return holder.x


def switch_after_many_rows(holder):
    holder.x += 1
    return 5.0 if holder.x > 50 else 0.0


def read_older_draw(holder):
    holder.history.append(numpyro.sample("x", dist.Normal()))
    return holder.history[-3] if len(holder.history) > 2 else 0.0


@pytest.mark.parametrize("is_reset_by_init", [False, True])
@pytest.mark.parametrize(
    "get_mean",
    [
        store_draw,
        count_rows,
        switch_after_many_rows,
        read_older_draw,
        lambda holder: holder.generator.normal(),
    ],
)
def test_state_outside_the_model_is_refused(get_mean, is_reset_by_init):
    holder = types.SimpleNamespace(x=0, history=[], generator=np.random.default_rng(0))

    def init(params):
        if is_reset_by_init:
            holder.x, holder.history = 0, []
        return 0.0

    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal(get_mean(holder), 1.0))
        return state

    for _ in range(2):
        with pytest.raises(ModelError, match=r"test_edits.py:\d+.*not called for each row"):
            smcgpu.filter(KEY, smcgpu.Model(init, step), WALK_DATA)


def test_logging_and_memoizing_are_allowed(traces):
    holder = types.SimpleNamespace(call_count=0, log=[], sd=None)

    def get_sd():
        holder.call_count += 1
        holder.log.append("called")
        holder.sd = holder.sd or 1.25
        return holder.sd

    model = create_model(get_sd)
    assert_sd(model, 1.25)
    assert type(holder.call_count) is int
    assert_sd(model, 1.25)
    assert len(traces) == 1
