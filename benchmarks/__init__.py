"""smcgpu beside its peers. Run `python -m benchmarks` from the root of a checkout."""
