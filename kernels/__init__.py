"""Array programs: random numbers, samplers, densities, weights and resampling.

Nothing here knows about models, NumPyro or the rest of smcgpu.
"""
