"""Every algorithm lowers for a GPU and a TPU, with no call to the host and no rounded product."""

import re

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import smcgpu
from smcgpu.models import mixed, nile, regression, volatility
from tests.support import KEY

Y, DATA = {"y": np.ones(3)}, {"y_n": np.ones(3), "y_l": np.ones(3)}
SDS = {"sd_level": 38.0, "sd_flow": 123.0}
FEW, START = {"particles": 64}, {"start": volatility.PARAMS, "iterations": 2}
CHAINS = FEW | {"warmup": 20, "draws": 2}


def logistic(design, labels):
    weights = numpyro.sample("weights", dist.Normal(np.zeros(design.shape[1])))
    numpyro.sample("labels", dist.Bernoulli(logits=design @ weights), obs=labels)


def forecast(key):
    return smcgpu.forecast(key, mixed.model, smcgpu.filter(key, mixed.model, DATA, **FEW), steps=2)


CALLS = {
    "filter": lambda key: smcgpu.filter(key, mixed.model, DATA, lag=1, predict=True, **FEW),
    "alive": lambda key: smcgpu.filter(key, volatility.model, Y, volatility.PARAMS, alive=True),
    "moves": lambda key: smcgpu.filter(key, volatility.model, Y, move=smcgpu.HMC(), **FEW),
    "forecast": forecast,
    "exact smooth": lambda key: smcgpu.smooth(key, nile.plain, {"flow": np.ones(3)}, SDS),
    "smooth": lambda key: smcgpu.smooth(key, volatility.model, Y, volatility.PARAMS, **FEW),
    "regression": lambda key: smcgpu.filter(
        key, regression.model, Y, {"regressors": 40}, inputs={"x": np.ones((3, 40))}
    ),
    "infer": lambda key: smcgpu.infer(key, logistic, (np.ones((50, 40)), np.ones(50))),
    "pmmh": lambda key: smcgpu.pmmh(key, volatility.model, Y, **CHAINS),
    "particle_gibbs": lambda key: smcgpu.particle_gibbs(key, volatility.model, Y, **CHAINS),
    "smc2": lambda key: smcgpu.smc2(key, volatility.model, Y, **FEW),
    "if2": lambda key: smcgpu.fit(key, volatility.model, Y, **START, **FEW),
    "gradient": lambda key: smcgpu.fit(key, volatility.model, Y, algorithm="gradient", **START),
    "lbfgs": lambda key: smcgpu.fit(key, nile.plain, {"flow": np.ones(3)}, start=SDS),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_exports(name):
    arrays = jax.jit(lambda key: jax.tree.leaves(CALLS[name](key)))
    program = jax.export.export(arrays, platforms=["cuda", "tpu"])(KEY).mlir_module()
    assert not re.findall(r"custom_call @\w*callback|stablehlo\.(?:send|recv|outfeed)", program)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32", program)
    assert not [each for each in products if "HIGHEST" not in each]
