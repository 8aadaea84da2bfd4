#!/usr/bin/env bash
# Runs the GPU kernels' tests under compute-sanitizer, in one process a core, and fails on any finding.
# Usage: scripts/sanitize-gpu.sh KILN_TESTS [memcheck] [racecheck]
set -euo pipefail
tests=$1 tools=${*:2}
if [ ! -e /dev/nvidiactl ] || ! command -v compute-sanitizer >/dev/null; then
  echo "This needs an NVIDIA GPU, and the CUDA toolkit's compute-sanitizer on the PATH." >&2
  exit 1
fi

declare -A filters=(
  [memcheck]='Ops/cuda.*:GpuLayers.*:GpuLayers/all.*:*Hopper*MatchesTheReference*'
  # The tuner's thousands of launches would take hours under it, so it sees the variants that the cost model picks.
  [racecheck]='Ops/cuda.*:GpuLayers.*:GpuLayers/first.*:*Hopper*FirstTiles*'
)
export KILN_RUN_ONCE=1 GTEST_TOTAL_SHARDS=$((4 * $(nproc)))
for tool in ${tools:-memcheck racecheck}; do
  seq 0 $((GTEST_TOTAL_SHARDS - 1)) | xargs -P "$(nproc)" -I{} env GTEST_SHARD_INDEX={} \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 4 "$tests" --gtest_filter="${filters[$tool]}"
  echo "$tool found nothing."
done
