"""Sequential Monte Carlo on JAX, for models written as NumPyro step functions."""

import importlib
import sys

import lazy_loader

__version__ = "0.1.0.dev0"

# The public list is in __init__.pyi. Each name loads when it is first used, so `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "jax" in sys.modules:  # otherwise the user's first `jit` would load it, and be traced twice
    importlib.import_module("smcgpu.compiler.trace_context")
