"""Choose between the accelerator and the host's CPU for a call that names no device.

A time step costs an accelerator several kernel launches however little work it has, and a CPU
only the work. So a narrow, sequential call is faster on the host.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from smcgpu.kernels.spreading import TOGETHER, Spread

MIN_ACCELERATOR_WORK = 5e5


def select_device(step_work: float, spread: Spread = TOGETHER) -> Any:
    """Return the device for a call, or None for JAX's default.

    Args:
        step_work: The scalar operations in one time step, over all particles that run at once.
        spread: The caller's `devices`. Those, and `jax.default_device`, are always obeyed.
    """
    if spread.device or spread.mesh or jax.config.jax_default_device:
        return spread.device
    if step_work >= MIN_ACCELERATOR_WORK or jax.default_backend() == "cpu":
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return None


def use_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the default, unless it is None. Results are not committed to it."""
    return jax.default_device(device) if device else contextlib.nullcontext()


def bind_device(function: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """Return `function`, run under `use_device(device)`."""

    def call_on_device(*arguments: Any) -> Any:
        with use_device(device):
            return function(*arguments)

    return call_on_device if device else function
