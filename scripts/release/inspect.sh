# shellcheck shell=bash
# Checks that read a built file without running it: what it needs, and what it exports.

# refuse_lines WHY COMMAND...: the command must print nothing.
refuse_lines() {
  local lines
  lines=$("${@:2}") || (($? == 1))  # grep's status for no match
  [[ -z $lines ]] || { printf '%s\nkvattn: %s\n' "$lines" "$1" >&2 && exit 1; }
}

# check_sdist FILE: it takes in whatever .gitignore does not name, such as a model left in the clone.
# shellcheck disable=SC2154 # common.sh sets root
check_sdist() {
  local packed tracked
  if [[ ! -e $root/.git ]]; then
    echo "kvattn: this is no clone, so nothing checks the sdist for stray files" >&2
    return
  fi
  packed=$(tar -tf "$1" --quoting-style=literal | cut -d/ -f2-)
  tracked=$(git -C "$root" -c core.quotePath=false ls-files)
  refuse_lines "the sdist has those files, which git does not track; add or move them" \
    grep -Fxv -e PKG-INFO -f <(echo "$tracked") <<<"$packed"
}

# check_kernels_apart BUILD-FOLDER: only on ELF can dispatch rename a function that the linker might
# take for another file's, so elsewhere the kernels must define none outside their own namespace.
check_kernels_apart() {
  local functions
  functions=$(llvm-nm --demangle --defined-only --extern-only --print-file-name \
    "$1/src/libkvattn_dispatch.a" | grep 'kernels.cpp.* [TW] ')
  refuse_lines "$1: link order decides which copy of those functions runs" \
    grep -Ev 'kvattn(::|::detail::|6detail[0-9]+)(avx|generic|neon)' <<<"$functions"
}

# check_needs FILE: it may need only libraries that every such system has.
check_needs() {
  local headers needed own
  headers=$(llvm-objdump --private-headers "$1")
  case $headers in
    *'file format elf'*)
      needed=$(awk '$1 == "NEEDED" { print $2 }' <<<"$headers")
      own='^(lib(c|dl|m|pthread)|ld-linux[-a-z0-9]*)\.so'
      [[ ${1##*/} != _core.* ]] || own+='|^libgcc_s\.so'
      check_glibc "$1" "$headers"
      ;;
    *'file format coff'*)
      needed=$(awk '/DLL Name/ { print $3 }' <<<"$headers")
      own='^(advapi32|kernel32|msvcrt)\.dll$'
      [[ $1 != *.exe ]] || own+='|^shell32\.dll$'
      ;;
    *)
      needed=$(grep -A2 LC_LOAD_DYLIB <<<"$headers" | awk '$1 == "name" { print $2 }')
      own='^/usr/lib/libSystem\.'
      ;;
  esac
  refuse_lines "$1 needs those, which are no part of its system" grep -Eivn "$own" <<<"$needed"
  refuse_lines "$1 has a search path" grep -E 'RPATH|RUNPATH' <<<"$headers"
}

# check_glibc FILE HEADERS
# shellcheck disable=SC2154 # targets.sh sets it
check_glibc() {
  local newest
  newest=$({ echo "GLIBC_$oldest_glibc" && grep -o 'GLIBC_.*' <<<"$2"; } | sort -V | tail -n 1)
  [[ $newest == "GLIBC_$oldest_glibc" ]] || { echo "kvattn: $1 needs $newest" >&2 && exit 1; }
}

# check_exports LIBRARY PATTERN: it must export names, and each must start with the pattern.
check_exports() {
  local names
  case $1 in
    *.dll) names=$(llvm-readobj --coff-exports "$1" | awk '$1 == "Name:" { print $2 }') ;;
    *.dylib) names=$(llvm-objdump --macho --exports-trie "$1" | awk '/^0x/ { print substr($2, 2) }') ;;
    *) names=$(llvm-nm --dynamic --defined-only "$1" | awk '{ print $3 }') ;;
  esac
  refuse_lines "$1 must export only $2*" grep -Evn "^($2)" <<<"$names"
}

# check_binaries FOLDER: of an archive or a wheel.
# shellcheck disable=SC2154 # common.sh sets root
check_binaries() {
  local file count=0
  while read -r file; do
    check_needs "$file"
    case ${file##*/} in
      libkvattn.*) check_exports "$file" kvattn_ ;;
      _core.*) check_exports "$file" Py ;;
    esac
    count=$((count + 1))
  done < <(find "$1" -type f -regex '.*\(/kvattn-tune\|\.exe\|\.dll\|\.dylib\|\.so[.0-9]*\)')
  ((count >= 3)) || { echo "kvattn: $1 lacks a program or a library" >&2 && exit 1; }
  refuse_lines "those files name a folder of this machine" \
    grep -rlF -e "$root/build/" -e "$(realpath "$root/build/toolchains")/" "$1"
}
