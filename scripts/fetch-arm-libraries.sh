#!/usr/bin/env bash
# Unpacks Debian's arm64 builds of the libraries that Tensorkiln and its tests link into FOLDER, for a cross-build.
# Unlike `dpkg --add-architecture`, this needs no root and changes none of the machine's own packages.
# Usage: scripts/fetch-arm-libraries.sh FOLDER
set -euo pipefail
folder=$(realpath -m "$1")
[[ ! -d $folder ]] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,archives/partial,root}
touch "$work/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
  -o Debug::NoLocking=1 -o "Dir::State::Lists=$work/lists" -o "Dir::State::Status=$work/status" -o "Dir::Cache=$work")

echo "Fetching arm64 libraries into $1" >&2
# One unreachable third-party source must not stop the download.
"${apt[@]}" update || true
"${apt[@]}" install -y --download-only --no-install-recommends \
  zlib1g-dev libsnappy-dev libjpeg-dev libpng-dev libexif-dev libminizip-dev libgtest-dev
for package in "$work"/archives/*.deb; do
  # The cross-compiler has its own C and C++ runtimes, which must not be mixed with these.
  case ${package##*/} in
    libc6* | libc-* | libgcc* | libstdc++* | linux-libc-dev*) ;;
    *) dpkg-deb --extract "$package" "$work/root" ;;
  esac
done
# Some links name their target from the root.
find "$work/root" -type l -lname '/*' | while read -r link; do
  ln -sfnr "$work/root$(readlink "$link")" "$link"
done
mkdir -p "$(dirname "$folder")"
mv "$work/root" "$folder"
