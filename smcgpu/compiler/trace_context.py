"""A value in the key of JAX's `jit` cache, which knows nothing of NumPyro's handlers.

Creating it invalidates every cached trace, including one in progress. It is therefore created
before the user's first `jit`: when smcgpu is imported after JAX, or else when `Model` is loaded.
"""

import jax
import jax.extend  # it adds values of JAX's own to the key

CACHE_EPOCH = jax.make_user_context(default_value=None)
