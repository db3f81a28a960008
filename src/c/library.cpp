// What the C library says of itself.
#include <kvattn/view/kernels.hpp>

#include "pointers.hpp"
#include "status.hpp"

const char* kvattn_version() { return KVATTN_VERSION; }

kvattn_status* kvattn_isa(const char** name) {
  return kvattn::c::guarded([&] { kvattn::c::needed("name", name) = kvattn::isa(); });
}
