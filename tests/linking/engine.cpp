// Decodes one step. It is compiled twice, with different flags and under different names.
#include "engine.hpp"

#include <kvattn/kvattn.hpp>

EngineReport KVATTN_ENGINE(const void* foreign_view) {
  using namespace kvattn;
  static DenseCache<Store<F16>> cache({.heads = 1, .key_dim = 32}, {.capacity = 2});
  float data[64] = {};
  for (int i = 0; i < 64; ++i) data[i] = i < 32 ? 1.0F : 3.0F;
  cache.truncate(0, 0);
  cache.append(0, rows(data, 2, 1, 32), rows(data, 2, 1, 32));
  const float query[32] = {};
  float output[32] = {};
  static CacheView view;
  view = cache.view();
  attend(foreign_view == nullptr ? view : *static_cast<const CacheView*>(foreign_view), 0,
         rows(query, 1, 1, 32), rows(output, 1, 1, 32));
  return {isa(), output[31], reinterpret_cast<std::uintptr_t>(view.keys.kernels->encode), &view};
}
