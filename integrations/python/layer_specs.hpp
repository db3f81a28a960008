// The specs of a ModelCache's layers.
#pragma once

#include "shared_cache.hpp"

namespace kvattn::python {

/// A list of specs, as the library and a `SharedModel` take it.
struct Specs {
  std::vector<LayerSpec> all;
  std::vector<LayerShape> shapes;

  explicit Specs(nb::handle layers);
};

}  // namespace kvattn::python
