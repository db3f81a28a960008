#!/usr/bin/env bash
# Times a release's wheel against the package that the system's g++ builds with -march=native.
# The argument is the folder that has the wheels; by default, the one that scripts/release.sh fills.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

wheels=${1:-$root/build/release/dist}
if ! compgen -G "$wheels/kvattn-*.whl" >/dev/null; then
  echo "kvattn: $wheels has no wheel; run scripts/release.sh wheels, or name a folder" >&2
  exit 2
fi
install_missing g++ make cmake libxsimd-dev python3-dev python3-venv
install_python bench-wheel/python nanobind==3.1.0 numpy==2.4.6 scikit-build-core==1.2.1
folder=$root/build/bench-wheel
install=("$folder/python/bin/pip" install --quiet --disable-pip-version-check --no-deps --target)

rm -rf "$folder"/{wheel,native}
"${install[@]}" "$folder/wheel" --no-index --only-binary :all: --find-links "$wheels" kvattn
echo "kvattn: building the package for this CPU" >&2
CXX=g++ CXXFLAGS=-march=native CMAKE_BUILD_PARALLEL_LEVEL=$jobs "${install[@]}" "$folder/native" \
  --no-build-isolation -C "build-dir=$folder/build" -C "cmake.define.KVATTN_ISAS=$(best_isa)" "$root"
exec "$folder/python/bin/python" -B "$root/bench/python/two_builds.py" "$folder"/{wheel,native}
