#!/usr/bin/env bash
# Test and benchmark on an NVIDIA GPU, in 8 minutes with 16 cores and with no network.
#
#   benchmarks/on_gpu.sh [--rehearse] [OUTPUT_DIRECTORY]
#
# Install ".[cuda,test,bench]" first. Each result is written to OUTPUT_DIRECTORY (default: out) as it
# arrives. --rehearse runs a few small cases on any device.
set -uo pipefail

# Those that depend most on the device come first.
tests=(
    tests/kernels tests/test_filter.py tests/test_long_calls.py tests/test_faults.py tests/stored
    tests/scale/test_{placement,resuming}.py tests/streams/test_stream.py
    tests/delay/test_library.py tests/smoothing/test_exact.py tests/precision/test_streams.py
)
# The workers compile in waves, so cases of similar cost stand together.
cases=(
    bootstrap:{volatility,sir,lorenz}:{1x1000,1x1000000,1024x1024} kalman:{1x4,1x32,1000x1}
    defaults:{filter_1e3,filter_1e4,filter_1e5,exact_filter}
    published:{measles,cholera}:1296x5000 published:sp500:864x1000
    defaults:{exact_smooth,exact_fit,moves,smooth,stream,infer,fit,pmmh,smc2}
    mixed:1x16384 smoothing:1x10000 tempering:logistic birth_death:1x100000
)
test_seconds=170 total_seconds=470 platform=gpu worker_count=$(nproc)
if [[ ${1-} == --rehearse ]]; then
    shift
    tests=(tests/kernels/test_weights.py)
    cases=(kalman:1x1 defaults:exact_filter)
    platform='' worker_count=2
fi

output_directory=$(realpath -m "${1:-out}")
mkdir -p "$output_directory" && cd "$(dirname "$0")/.." || exit
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONUNBUFFERED=1 # the processes share the card
python3 -c "import jax; print(jax.devices('$platform' or None))" || exit

status=0
timeout --signal=INT --kill-after=10 "$test_seconds" \
    python3 -m pytest -v --tb=short -n "$worker_count" --maxprocesses "$worker_count" "${tests[@]}" \
    >"$output_directory/tests.txt" 2>&1 || status=1
grep -E '^(FAILED|ERROR|=.* in )' "$output_directory/tests.txt"
python3 -m benchmarks "${cases[@]}" --workers "$worker_count" \
    --timeout $((total_seconds - SECONDS)) --output "$output_directory/benchmark.json" || status=1
exit "$status"
