"""Objects that come and go in the plane, seen among clutter.

Inputs: `points`, each scan's detections as (most, 2), padded with NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln

import smcgpu
from smcgpu.models import Named

PARAMS = {"capacity": 10, "births": 0.1, "lifetime": 10.0, "detection": 0.9, "clutter": 10.0}
HALF_WIDTH, NOISE = 10.0, 0.1**0.5

# An object is its position, velocity and acceleration, each along two axes.
MOTION = np.array([[1.0, 1.0, 0.5], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]])
FIRST_SD, STEP_SD = np.sqrt([5.0, 0.1, 0.01]), np.array([0.0, 0.0, 0.1])


def init(params: Named) -> smcgpu.Slots:
    return smcgpu.Slots.empty("objects", params["capacity"], {"x": jnp.zeros((2, 3)), "age": 0})


def step(params: Named, objects: smcgpu.Slots, inputs: Named) -> smcgpu.Slots:
    age = objects.items["age"]
    ends = numpyro.sample("ends", dist.Bernoulli(_hazard(age, params["lifetime"])))
    objects, born = objects.remove(ends).reserve(
        numpyro.sample("births", dist.Poisson(params["births"]))
    )
    area = dist.Uniform(-HALF_WIDTH, HALF_WIDTH).expand((objects.capacity, 2))
    start = numpyro.sample("start", area)[..., None] * np.eye(3)[0]
    new = born[:, None, None]
    moved = dist.Normal(
        jnp.where(new, start, objects.items["x"] @ MOTION.T), jnp.where(new, FIRST_SD, STEP_SD)
    )
    objects = objects.put({"x": numpyro.sample("x", moved), "age": jnp.where(born, 0, age + 1)})
    numpyro.deterministic("objects", objects.count)
    _observe(params, objects, inputs["points"])
    return objects


def _observe(params: Named, objects: smcgpu.Slots, points: Array) -> None:
    """Each object in turn claims a point, or none, in proportion to how well that would fit."""
    real, points = ~jnp.isnan(points[:, 0]), jnp.nan_to_num(points)
    position, area = objects.items["x"][..., 0], (2 * HALF_WIDTH) ** 2
    fits = smcgpu.predictive(dist.Normal(position[:, None], NOISE), points[None]).sum(-1)
    odds = fits + jnp.log(
        area / params["clutter"] * params["detection"] / (1 - params["detection"])
    )

    def claim(free: Array, own: Any) -> tuple[Array, Any]:
        choices = dist.Categorical(
            logits=jnp.append(jnp.where(free & own[0], own[1], -jnp.inf), 0.0)
        )
        point = numpyro.sample("point", choices, infer={"delay": False})
        return free & (jnp.arange(len(free)) != point), (point, choices.log_prob(point))

    free, claims = lax.scan(claim, real, (objects.used, odds))
    claimed, log_chances = claims
    seen = claimed < len(points)
    with numpyro.handlers.mask(mask=seen[:, None]):
        numpyro.sample("y", dist.Normal(position, NOISE), obs=points.at[claimed].get(mode="clip"))
    with numpyro.handlers.mask(mask=objects.used):
        numpyro.sample("detected", dist.Bernoulli(params["detection"]), obs=seen.astype(int))
    numpyro.sample("clutter", dist.Poisson(params["clutter"]), obs=free.sum() - 1)
    # The points come in a random order, and the claims were a proposal.
    orders = gammaln(free.sum() + 1.0) - gammaln(real.sum() + 1.0)
    numpyro.factor("association", orders - free.sum() * jnp.log(area) - log_chances.sum())


def _hazard(age: Array, lifetime: Array) -> Array:
    """The chance that a Poisson lifetime is `age`, given that it is no less."""
    terms = jnp.cumprod(lifetime / (age[:, None] + jnp.arange(1, 65)), axis=1)
    return 1 / (1 + terms.sum(1))


model = smcgpu.Model(init, step)
