"""Streams and checkpoints that earlier releases wrote open, and continue to the exact answers."""

import shutil

import numpy as np
import pytest
from scipy import special, stats

import smcgpu
from tests.stored import cases
from tests.stored.cases import FLIPS, READINGS, SAVED_ROW_COUNT, STREAM_CASES
from tests.support import ROOT, UNLIKELY

VERSIONS = ["version_1", "version_2"]
FIXTURES = ROOT / "tests/fixtures"
ROW_COUNT = len(READINGS)
REMAINING = slice(SAVED_ROW_COUNT, None)


def solve_gaussian(state_covariance):
    """The log evidence and the smoothed means, for `READINGS` with noise of variance 1."""
    covariance = state_covariance + np.eye(ROW_COUNT)
    log_evidence = stats.multivariate_normal(cov=covariance).logpdf(READINGS)
    return log_evidence, state_covariance @ np.linalg.solve(covariance, READINGS)


def solve_walk():
    step_counts = np.arange(1, ROW_COUNT + 1)
    return solve_gaussian(0.25 * np.minimum.outer(step_counts, step_counts))


def solve_regimes():
    probabilities, log_evidence = np.full(2, 0.5), 0.0
    for reading in READINGS:
        joint = probabilities @ [[0.8, 0.2], [0.1, 0.9]] * stats.norm.pdf(reading, [0, 2])
        probabilities, log_evidence = joint / joint.sum(), log_evidence + np.log(joint.sum())
    return log_evidence, probabilities[1]


def compute_expected(name):
    """The exact values of `continue_stream`."""
    if name == "table":
        return solve_regimes()
    if name == "conjugate":
        heads, tails = FLIPS.sum(), ROW_COUNT - FLIPS.sum()
        return special.betaln(2 + heads, 3 + tails) - special.betaln(2, 3), 0.0
    if name == "move":
        log_evidence, means = solve_gaussian(1 + 0.25 * np.eye(ROW_COUNT))
        return log_evidence, means[-1]
    log_evidence, means = solve_walk()
    return log_evidence, means[-1], means[-3]


def continue_stream(stream, case):
    """The log evidence, the last mean and, with `lag`, the last lagged mean."""
    summaries = stream.extend({"y": case.observations[REMAINING]})
    lagged = [summaries.lagged_mean[-1]] if "lag" in case.options else []
    return [stream.log_evidence, summaries.mean[-1], *lagged]


def assert_within_monte_carlo_error(actual, expected, replicates):
    error = np.std(replicates, axis=0, ddof=1)
    tolerance = stats.t.isf(UNLIKELY / 2, len(replicates) - 1) * error
    np.testing.assert_array_less(np.abs(np.subtract(actual, expected)), tolerance)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        *((name, "version_1") for name in STREAM_CASES),
        *((x, "version_2") for x in ("lag", "table")),
    ],
)
def test_stored_stream_continues_to_the_exact_answer(name, version):
    case = STREAM_CASES[name]
    stream = smcgpu.Stream.load(FIXTURES / version / f"streams/{name}.ckpt", case.model)
    assert stream.rows == SAVED_ROW_COUNT
    actual = continue_stream(stream, case)
    if case.options.get("delay", True):
        np.testing.assert_allclose(actual, compute_expected(name), rtol=1e-5)
    else:
        replicates = [continue_stream(case.create_stream(seed), case) for seed in range(1, 41)]
        assert_within_monte_carlo_error(actual, compute_expected(name), replicates)


def test_version_2_files_identify_their_model(tmp_path, row_counts):
    def step_until_late(params, state, inputs):
        return cases.step_walk(params, state + (inputs["t"] > 10**6), inputs)

    edited = smcgpu.Model(cases.init_zero, step_until_late)
    with pytest.raises(smcgpu.ModelError, match="different model"):
        smcgpu.Stream.load(FIXTURES / "version_2/streams/lag.ckpt", edited)
    resume_call(lambda: cases.run_filter(model=edited), "version_2", tmp_path)
    assert sum(row_counts) == ROW_COUNT


def resume_call(call, version, directory):
    shutil.copytree(FIXTURES / version / "checkpoints", directory, dirs_exist_ok=True)
    with smcgpu.checkpointing(directory, name=cases.CHECKPOINT_NAME):
        return call()


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_filter_checkpoint_is_resumed(version, tmp_path, row_counts):
    result = resume_call(cases.run_filter, version, tmp_path)
    assert sum(row_counts) == ROW_COUNT - SAVED_ROW_COUNT
    log_evidence, means = solve_walk()
    replicates = [(run.log_evidence, run.mean[-1]) for run in map(cases.run_filter, range(1, 41))]
    actual = (result.log_evidence, result.mean[-1])
    assert_within_monte_carlo_error(actual, (log_evidence, means[-1]), replicates)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_smoother_checkpoint_is_resumed(version, tmp_path, row_counts):
    result = resume_call(cases.run_smoother, version, tmp_path)
    resumed_row_count = sum(row_counts)
    row_counts.clear()
    cases.run_smoother()
    assert resumed_row_count == sum(row_counts) - SAVED_ROW_COUNT
    log_evidence, means = solve_walk()
    np.testing.assert_allclose(result.log_evidence, log_evidence, rtol=1e-5)
    np.testing.assert_allclose(result.mean, means, atol=1e-5)
