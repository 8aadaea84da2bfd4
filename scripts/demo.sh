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

rows=()
for precision in fp32 fp16 int8; do
  engine=$folder/lenet5-$precision.kiln data=()
  [[ $precision != int8 ]] || data=(--calibration "$example/calibration.npz")
  show build "$example/lenet5.onnx" -o "$engine" --precision $precision --opt-shapes images:128x1x28x28 "${data[@]}"
  error=$(show check "$engine" --against "$example/lenet5.onnx" -i "$example/test_images.npz" --json | field relative_l2)
  score=$(show run "$engine" -i "$example/test_images.npz" --truth "$example/test_labels.npy" --json | field accuracy)
  speed=$(show bench "$engine" --duration 1 --json)
  rows+=("$precision $score $error $(field median <<<"$speed") $(field items_per_second <<<"$speed") $(wc -c <"$engine")")
  echo
done
show run "$engine" -i "$example/boot.png" --preprocess scale=1 --labels "$example/classes.txt" --top-k 3

echo
echo "LeNet-5 on 500 Fashion-MNIST test images, timed at batch 128"
printf '%s\n' "${rows[@]}" | awk '
  BEGIN { printf "%-10s %9s %18s %12s %10s %10s\n", "precision", "accuracy", "error (rel. L2)", "ms a batch", "images/s", "engine" }
  { printf "%-10s %8.1f%% %18.1e %12.3f %10.0f %6.0f KiB\n", $1, 100 * $2, $3, $4, $5, $6 / 1024 }'
echo
echo "Your own model: $kiln build model.onnx -o model.kiln"
