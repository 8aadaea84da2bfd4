#!/usr/bin/env bash
# Tests a cross-build under qemu-user, as one core with the dot-product instructions and one without.
# Usage: scripts/test-arm.sh ARM_BUILD NATIVE_KILN
set -euo pipefail
build=$(realpath "$1") native=$2 example=$(dirname "$0")/../examples/fashion_mnist
engines=$build/saved_elsewhere
export XDG_CACHE_HOME=$build/cache
declare -A instruction_sets=([neoverse-n1]=neon_dot [cortex-a72]=neon)

emulate() {
  qemu-aarch64 -cpu "$core" -L /usr/aarch64-linux-gnu \
    -E "LD_LIBRARY_PATH=$build/libraries/usr/lib/aarch64-linux-gnu:$build/libraries/lib/aarch64-linux-gnu" "$@"
}

# Builds an engine on this machine, and keeps its answers beside it. Level 0 leaves out the algorithms that only
# some processors use, so the bits must be the same.
save() {
  "$native" build "$example/lenet5.onnx" -o "$engines/$1.kiln" --device cpu --optimization-level 0 --quiet "${@:2}"
  "$native" run "$engines/$1.kiln" -i "$example/test_images.npz" -o "$engines/$1.npz" --quiet >/dev/null
}

mkdir -p "$engines"
save fp32
save fp16 --precision fp16
save int8 --precision int8 --calibration "$example/calibration.npz"
save int4 --weight-precision int4

test_core() {
  local core=$1 answers=$build/answers-$1.npz
  export XDG_CACHE_HOME=$build/cache/$core
  emulate "$build/bin/kiln" doctor | grep -w "${instruction_sets[$core]}"
  for engine in "$engines"/*.kiln; do
    emulate "$build/bin/kiln" run "$engine" -i "$example/test_images.npz" -o "$answers" --quiet >/dev/null
    cmp "$answers" "${engine%.kiln}.npz"
    echo "${engine##*/} gives the same bits"
  done
  emulate "$build/bin/kiln_tests" --gtest_brief=1
}

# Emulation is slow and mostly single-threaded, so the cores run side by side.
runs=()
for core in "${!instruction_sets[@]}"; do
  test_core "$core" 2>&1 | sed -u "s/^/$core: /" &
  runs+=($!)
done
status=0
for run in "${runs[@]}"; do wait "$run" || status=1; done
exit "$status"
