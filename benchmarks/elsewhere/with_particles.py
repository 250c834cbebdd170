"""Jobs on stochastic volatility for the `particles` library, which needs NumPy 1."""

import json
import sys
import time

import numpy as np
import particles
from particles import distributions, mcmc, smc_samplers, state_space_models
from scipy.special import expit

NAMES = ["mu", "logit_rho", "log_sigma"]
PRIOR = distributions.StructDist(
    {
        "mu": distributions.Normal(0.0, 2.0),
        "logit_rho": distributions.LogitD(distributions.Beta(9.0, 1.0)),
        "log_sigma": distributions.LogD(distributions.Gamma(2.0, 4.0)),
    }
)


def model(mu, logit_rho, log_sigma):
    return state_space_models.StochVol(mu=mu, rho=expit(logit_rho), sigma=np.exp(log_sigma))


def columns(theta):
    return np.stack([theta[name] for name in NAMES], -1)


def smooth(y, size, params):
    bootstrap = state_space_models.Bootstrap(state_space_models.StochVol(**params), y)
    run = particles.SMC(fk=bootstrap, N=size, store_history=True)
    run.run()
    return np.mean(run.hist.backward_sampling_mcmc(size), 1)


def pmmh(y, size, draws, start, covariance):
    first, order = PRIOR.rvs(1), [NAMES.index(name) for name in PRIOR.rvs(1).dtype.names]
    for name, value in zip(NAMES, start, strict=True):
        first[name] = value
    tuned = {"adaptive": False, "rw_cov": np.array(covariance)[np.ix_(order, order)]}
    run = mcmc.PMMH(draws, ssm_cls=model, prior=PRIOR, data=y, Nx=size, theta0=first, **tuned)
    run.run()
    return columns(run.chain.theta)


def smc2(y, size, filters):
    nested = smc_samplers.SMC2(ssm_cls=model, prior=PRIOR, data=y, init_Nx=size, len_chain=10)
    run = particles.SMC(fk=nested, N=filters // 10)
    run.run()
    return run.W @ columns(run.X.theta)


job, seconds, values = json.load(sys.stdin), [], []
method = {"smooth": smooth, "pmmh": pmmh, "smc2": smc2}[job.pop("method")]
np.random.seed(0)
for _ in range(job.pop("runs")):
    begun = time.perf_counter()
    values += method(**job).ravel().tolist()
    seconds.append(time.perf_counter() - begun)
json.dump([seconds, values], sys.stdout)
