// A file that asks the library about itself, as one for settings or logging does. It is compiled
// without optimizing, and so must bring no kernel that the linker could pick.
#include <kvattn/kvattn.hpp>

std::string describe(const kvattn::CacheConfig& config, const kvattn::Shape& shape) {
  return kvattn::isa() + config.resolve(shape).to_string() +
         std::to_string(kvattn::dense_cache_bytes(config, shape, {.capacity = 1}));
}
