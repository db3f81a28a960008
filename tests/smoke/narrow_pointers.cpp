// What .ci/emulate.sh builds for 32-bit x86. A cache that its pointers cannot span must be
// refused, and a small one must work, in any rounding mode.
#include <kvattn/kvattn.hpp>

#include <cfenv>
#include <cstdio>

using namespace kvattn;

namespace {

template <class Make>
bool is_refused(Make make) {
  try {
    make();
    return false;
  } catch (const CapacityError&) {
    return true;
  }
}

bool refuses_what_would_wrap() {
  using Dense = DenseCache<Store<F16>>;
  using Paged = PagedCache<Store<F16>>;
  return is_refused([] {
           return Dense({8, 128}, {.sequences = 33, .capacity = 32768});
         }) &&
         is_refused([] {
           return Paged({8, 128}, {.pages = 16385});
         }) &&
         is_refused([] { detail::Buffer<Index>().reserve((Index{1} << 29) + 1); });
}

bool stores_and_attends() {
  std::fesetround(FE_TOWARDZERO);
  DenseCache<Store<F16>, Store<U8<4>>> cache({1, 4}, {.capacity = 100});
  const float row[] = {0, 255, 100.9F, 0};
  cache.append(0, rows(row, 1, 1, 4), rows(row, 1, 1, 4));
  float output[4] = {};
  attend(cache, 0, rows(row, 1, 1, 4), rows(output, 1, 1, 4));
  return output[2] > 100.99F && output[2] < 101.01F;
}

}  // namespace

int main() try {
  const bool passed = sizeof(void*) == 4 && refuses_what_would_wrap() && stores_and_attends();
  std::printf("kvattn: with 32-bit pointers: %s\n", passed ? "passed" : "FAILED");
  return passed ? 0 : 1;
} catch (const Error& error) {
  std::printf("%s\n", error.what());
  return 1;
}
