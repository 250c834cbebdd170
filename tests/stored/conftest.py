import pytest

from smcgpu.inference import jobs


@pytest.fixture
def row_counts(all_long, monkeypatch):
    """The number of rows in each chunk that has run."""
    counts, stop = [], jobs.Pace.stop
    monkeypatch.setattr(jobs.Pace, "stop", lambda self, n: counts.append(n) or stop(self, n))
    return counts
