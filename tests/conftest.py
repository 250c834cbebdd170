import os

# By default each process takes 75% of a GPU, and pytest starts several.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from smcgpu.inference import jobs, placement


@pytest.fixture(autouse=True, scope="module")
def _few_compiled_programs():
    """Each holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _use_the_accelerator(monkeypatch):
    """Tests are small, so they would otherwise run on the host even where there is a GPU."""
    monkeypatch.setattr(placement, "MIN_ACCELERATOR_WORK", 0)


@pytest.fixture
def all_long(monkeypatch):
    """Every call runs a stretch at a time."""
    monkeypatch.setitem(jobs._LONG, jax.default_backend(), 0)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
