"""Limits on the sizes that a call's options ask for, checked before anything is compiled.

These estimates need no program. `memory.check_fits` later uses XLA's exact count.
"""

from collections.abc import Mapping
from typing import Any

import jax

from smcgpu.errors import ModelError
from smcgpu.inference import memory

MAX_LAG = 10**5
MAX_STEPS = 2**27  # the number of float64 values in the largest data file
_MAXIMA = {"lag": MAX_LAG, **dict.fromkeys(("steps", "warmup", "iterations"), MAX_STEPS)}
_POPULATION_OPTIONS = ("particles", "param_particles", "chains", "draws")
_BYTES_PER_PARTICLE = 32  # XLA counts 24 for a filter of one scalar; the rest is for its result
_BYTES_PER_VALUE = 4
_UNCHECKED_BYTES = 2**28  # fit any device, so small calls do not query it


def check_option_sizes(options: Mapping[str, Any], prefix: str = "") -> None:
    """Raise `ModelError` for options that are too large for any model.

    Args:
        options: A call's validated keyword options, including its defaults.
        prefix: The config table that holds them, for the message.
    """
    sizes = {name: value for name, value in options.items() if type(value) is int}
    for name, size in sizes.items():
        if size > _MAXIMA.get(name, size):
            raise ModelError(f"{prefix}{name} must be at most {_MAXIMA[name]:,}; got {size:,}.")
        if name in _POPULATION_OPTIONS:
            check_min_bytes(size * _BYTES_PER_PARTICLE, {prefix + name: size})
    for name in ("steps", "chains"):
        if name in sizes and "draws" in sizes:
            check_draws(sizes["draws"], sizes[name], name, prefix)


def check_draws(draw_count: int, length: int, length_name: str, prefix: str = "") -> None:
    """Raise `ModelError` if an output of shape (`draw_count`, `length`) cannot fit."""
    sizes = {f"{prefix}draws": draw_count, prefix + length_name: length}
    check_min_bytes(draw_count * length * _BYTES_PER_VALUE, sizes)


def check_min_bytes(byte_count: int, sizes: Mapping[str, int]) -> None:
    """Raise `ModelError`, naming `sizes`, if all devices together lack `byte_count` bytes."""
    if byte_count <= _UNCHECKED_BYTES:
        return
    device_bytes = memory.bytes_for_each(jax.local_devices())
    if (required_bytes := byte_count / jax.device_count()) > device_bytes:
        described = " and ".join(f"{name} = {size:,}" for name, size in sizes.items())
        raise ModelError(
            f"With {described}, this run needs {required_bytes / 2**30:,.1f} GiB on each device or "
            f"more, and each has {device_bytes / 2**30:.3g}. Use about "
            f"{100 * device_bytes / required_bytes:.2g}% of {' or '.join(sizes)}, or less."
        )
