#!/usr/bin/env bash
# Compiles the shipped LeNet-5 in three precisions, then checks, scores and times each engine.
# Usage: scripts/demo.sh KILN FOLDER
set -euo pipefail
kiln=$1 folder=$2 example=$(dirname "$0")/../examples/fashion_mnist
example=$(realpath --relative-to=. "$example")
export LC_ALL=C
mkdir -p "$folder"

show() {
  echo "\$ kiln $*" >&2
  "$kiln" "$@"
}

# The first number of that name in a command's JSON.
field() { awk -v key="\"$1\":" '$1 == key && !seen++ { print $2 * 1 }'; }

precisions=(fp32 fp16 int8)
declare -A checked
for precision in "${precisions[@]}"; do
  engine=$folder/lenet5-$precision.kiln data=()
  [[ $precision != int8 ]] || data=(--calibration "$example/calibration.npz")
  show build "$example/lenet5.onnx" -o "$engine" --precision "$precision" --opt-shapes images:128x1x28x28 "${data[@]}"
  error=$(show check "$engine" --against "$example/lenet5.onnx" -i "$example/test_images.npz" --json | field relative_l2)
  score=$(show run "$engine" -i "$example/test_images.npz" --truth "$example/test_labels.npy" --json | field accuracy)
  checked[$precision]="$score $error $(wc -c <"$engine")"
  echo
done

# The engines take short turns, so that a slow spell of the machine falls on all alike.
declare -A medians
for round in {1..8}; do
  for precision in "${precisions[@]}"; do
    bench=(bench "$folder/lenet5-$precision.kiln" --warmup 50 --duration 0.1 --json)
    medians[$precision]+=$(if ((round == 1)); then show "${bench[@]}"; else "$kiln" "${bench[@]}"; fi | field median)$'\n'
  done
done
rows=()
for precision in "${precisions[@]}"; do
  rows+=("$precision ${checked[$precision]} $(printf %s "${medians[$precision]}" | sort -g | sed -n 1p)")
done
echo
show run "$engine" -i "$example/boot.png" --preprocess scale=1 --labels "$example/classes.txt" --top-k 3

echo
echo "LeNet-5 on 500 Fashion-MNIST test images, timed at batch 128 (the best of 8 turns)"
printf '%s\n' "${rows[@]}" | awk '
  BEGIN { printf "%-10s %9s %18s %12s %10s %10s\n", "precision", "accuracy", "error (rel. L2)", "ms a batch", "images/s", "engine" }
  { printf "%-10s %8.1f%% %18.1e %12.3f %10.0f %6.0f KiB\n", $1, 100 * $2, $3, $5, 128000 / $5, $4 / 1024 }'
echo
echo "Your own model: $kiln build model.onnx -o model.kiln"
