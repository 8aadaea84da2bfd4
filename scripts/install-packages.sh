#!/usr/bin/env bash
# Installs the system packages that each named job (build, python, test, lint, sanitize, arm, integrations) needs
# and this machine lacks.
set -euo pipefail

python_is_complete() {
  python3 -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null
}

packages_for() {
  case $1 in
    build)
      echo g++ cmake ninja-build ccache zlib1g-dev libsnappy-dev libjpeg-dev libpng-dev libexif-dev libminizip-dev \
        libcli11-dev libdlpack-dev libfmt-dev libprotozero-dev libutfcpp-dev libxxhash-dev nlohmann-json3-dev
      ;;
    python) python_is_complete || echo python3-dev python3-venv ;;
    test)
      echo libgtest-dev locales pkg-config
      packages_for python
      ;;
    lint) echo clang-format-19 clang-tidy-19 shellcheck ;;
    sanitize) echo clang-19 libclang-rt-19-dev llvm-19 ;;
    arm) echo g++-aarch64-linux-gnu qemu-user ;;
    integrations)
      echo dataset-fashion-mnist libgl1 libglib2.0-dev
      command -v chromium >/dev/null || echo chromium
      ;;
    *)
      echo "There is no job '$1'." >&2
      return 2
      ;;
  esac
}

wanted=()
for job in "$@"; do
  names=$(packages_for "$job")
  read -r -a packages <<<"${names//$'\n'/ }"
  wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu. If the next step fails, install your system's: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi
echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
# One unreachable third-party source must not stop the installation.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
