#!/usr/bin/env bash
# Takes cmake and its options, and configures every CMake block of the manual as one project.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

ln -s "$root" kvattn
{
  echo 'cmake_minimum_required(VERSION 3.22)'
  echo 'project(engine CXX)'
  echo 'add_executable(engine kvattn/examples/decode.cpp)'
  echo 'add_executable(engine_tests kvattn/examples/conformance.cpp)'
  awk '/^```/ { inside = /cmake/; next } inside' kvattn/README.md kvattn/docs/*.md
} >CMakeLists.txt
grep -q kvattn::testing CMakeLists.txt
"$@" -S . -B build
