"""The limits on memory that a process runs under, and the compiled programs that it retains."""

import gc

import jax
import numpy as np
import pytest

import smcgpu
from smcgpu.inference import jobs, memory
from tests.support import KEY, WALK, walk_step


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("0::/", "memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_a_control_group_limit_is_found(membership, limit_file, tmp_path, monkeypatch):
    (tmp_path / limit_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / limit_file).write_text("123456\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.bytes_for_each(jax.devices("cpu")[:1]) == 123456


def test_executables_for_old_series_lengths_are_freed(monkeypatch, compilations):
    monkeypatch.setattr(jobs, "_MAX_CACHED_SHAPES", 2)
    model = smcgpu.Model(WALK.init, lambda params, x, inputs: walk_step(params, 0.731 * x, inputs))

    def count_executables_after(row_count):
        smcgpu.filter(KEY, model, {"y": np.ones(row_count)})
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    counts = [count_executables_after(row_count) for row_count in range(3, 8)]
    assert counts[0] < counts[1]
    assert max(counts[2:]) <= counts[1]
    compilations.clear()
    count_executables_after(6)
    assert not compilations
