#!/usr/bin/env bash
# Builds the release's files in build/release/dist. It makes the sdist first, and all else from that.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/release/build.sh
source "$root/scripts/release/build.sh"

targets=(linux-x86_64 wheels linux-aarch64 windows-x86_64 macos-arm64)
for target in "$@"; do
  [[ " ${targets[*]} " != *" $target "* ]] || continue
  echo "Usage: $0 [TARGET...]" >&2
  echo "Empties build/release/dist, and builds there the sdist, SHA256SUMS and those targets." >&2
  echo "By default, all of them: ${targets[*]}" >&2
  [[ $target == -h || $target == --help ]] || exit 2
  exit
done
(($#)) || set -- "${targets[@]}"
if ! grep -qw avx2 /proc/cpuinfo; then
  echo "kvattn: the release is built on Linux, on an x86-64 CPU with AVX2" >&2
  exit 1
fi

install_missing make cmake ccache llvm zip
install_newest_headers
install_ggml_headers
rm -rf "$release"
mkdir -p "$dist"
make_sdist
for target in "$@"; do
  if [[ $target == wheels ]]; then make_wheels; else make_archive "$target"; fi
done

cd "$dist"
sha256sum kvattn-* >SHA256SUMS
echo "kvattn: the release's files are in $dist:"
ls -1sh
