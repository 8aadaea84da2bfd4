#!/usr/bin/env bash
# Installs the committed sources in each way that a user might, each in a clean environment, and uses the result.
# Usage: scripts/test-packages.sh PYTHON [wheel|sdist|folder|git|cmake]...
set -euo pipefail
python=$1 ways=("${@:2}")
((${#ways[@]})) || ways=(wheel sdist folder git cmake)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$(dirname "$0")/.." "$work/source"
cp -r "$work/source/examples" "$work/examples"
cd "$work"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
model=examples/fashion_mnist/lenet5.onnx image=examples/fashion_mnist/boot.png

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

new_environment() { "$python" -m venv --clear environment; }

use_command() {
  "$1" build $model -o lenet5.kiln
  "$1" run lenet5.kiln -i $image --preprocess scale=1 --labels examples/fashion_mnist/classes.txt --top-k 1 | grep -i boot
}

install_and_use() {
  new_environment
  environment/bin/pip install "$1"
  use_command environment/bin/kiln
  environment/bin/python -c '
import numpy, tensorkiln
images = numpy.load("examples/fashion_mnist/test_images.npz")["images"]
classes = tensorkiln.load("lenet5.kiln").run([images])["logits"].argmax(1)
assert (classes == numpy.load("examples/fashion_mnist/test_labels.npy")).mean() > 0.85'
}

check_wheel() {
  local package size
  package=$(echo "$work"/environment/lib/python*/site-packages/tensorkiln) size=$(wc -c <"$1")
  echo "The wheel has $size bytes."
  ((size < 15000000)) || fail "the wheel is over 15 MB"
  [[ -f $package/py.typed && -f $package/_native.pyi ]] || fail "the wheel has no type stubs"
  [[ -f $package/lib/libkiln_onnxruntime.so && -f $package/lib/libkiln_tensorflow.so ]] || fail "the wheel lacks a plugin"
  if PIP_QUIET=0 environment/bin/pip freeze | grep -v -E '^(numpy|tensorkiln)'; then
    fail "the wheel needs more than NumPy"
  fi
  if ldd "$package"/bin/kiln "$package"/_native*.so | grep '=>' |
    grep -v -E "=> $package/|lib(c|m|mvec|gcc_s|stdc..)\.so"; then
    fail "the wheel loads this machine's libraries"
  fi
}

for way in "${ways[@]}"; do
  echo "== $way"
  case $way in
    wheel | sdist)
      new_environment
      environment/bin/pip install build
      environment/bin/python -m build "--$way" --outdir "$way" source >build.log 2>&1 || fail "$(cat build.log)"
      install_and_use "$(echo "$way"/*)"
      [[ $way != wheel ]] || check_wheel wheel/*
      ;;
    folder) install_and_use ./source ;;
    git) install_and_use "git+file://$work/source" ;;
    cmake)
      make -C source install PREFIX="$work/first" >build.log 2>&1 || fail "$(cat build.log)"
      rm -rf source/build
      mv first moved
      use_command moved/bin/kiln
      cmake -S examples/cpp -B example -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
      cmake --build example >/dev/null
      example/classify lenet5.kiln $image | grep 'class 9'
      ;;
    *) fail "there is no way '$way'" ;;
  esac
done
echo "${#ways[@]} passed, 0 failed"
