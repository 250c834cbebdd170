"""SMC² on stochastic volatility for smcx, which needs JAX 0.10."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import smcx


def natural(theta):
    return theta[0], jnp.minimum(jax.nn.sigmoid(theta[1]), 1 - 1e-6), jnp.exp(theta[2])


def from_prior(key, count):
    keys = jax.random.split(key, 3)
    logit_rho = jax.scipy.special.logit(jax.random.beta(keys[1], 9.0, 1.0, (count,)))
    log_sigma = jnp.log(jax.random.gamma(keys[2], 2.0, (count,)) / 4)
    return jnp.stack([2 * jax.random.normal(keys[0], (count,)), logit_rho, log_sigma], -1)


def log_prior(theta):
    mu, rho, sigma = natural(theta)
    return -(mu**2) / 8 + 9 * jnp.log(rho) + jnp.log1p(-rho) + 2 * jnp.log(sigma) - 4 * sigma


def first(key, count, theta):
    mu, rho, sigma = natural(theta)
    return mu + sigma / jnp.sqrt(1 - rho**2) * jax.random.normal(key, (count, 1))


def following(key, x, theta):
    mu, rho, sigma = natural(theta)
    return mu + rho * (x - mu) + sigma * jax.random.normal(key, x.shape)


def log_reading(y, x, theta):
    return -(x[0] + y[0] ** 2 * jnp.exp(jnp.minimum(-x[0], 50)) + jnp.log(2 * jnp.pi)) / 2


job, seconds, values = json.load(sys.stdin), [], []
model = from_prior, log_prior, first, following, log_reading, jnp.array(job["y"])
for seed in range(job["runs"]):
    begun = time.perf_counter()
    found = smcx.smc2(
        jax.random.key(seed), *model, job["filters"], job["size"], num_pmmh_steps=job["moves"]
    )
    values += (jnp.exp(found.filtered_log_weights[-1]) @ found.filtered_params[-1]).tolist()
    seconds.append(time.perf_counter() - begun)
json.dump([seconds, values], sys.stdout)
