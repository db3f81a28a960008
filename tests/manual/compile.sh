#!/usr/bin/env bash
# Takes a compiler and its flags, and compiles every C++ block of the manual. Each becomes the body
# of a function, and given.hpp declares what it takes from the reader's own program.
set -euo pipefail
cd "$(dirname "$0")/../.."

awk '
  /^#+ / { condition = /ggml/ ? "defined(KVATTN_HAS_GGML)" : 1 }
  inside && /^```/ { inside = 0; print "}\n#endif" }
  inside { print }
  /^```cpp/ {
    inside = 1
    printf "#if %s\nvoid block_%d() {\n#line %d \"%s\"\n", condition, ++count, FNR + 1, FILENAME
  }
  END { if (count == 0) print "#error no block of code was found" }
' README.md docs/*.md | "$@" -include tests/manual/given.hpp -fsyntax-only -x c++ -
