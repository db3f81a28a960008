#include "config.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace kvattn::python {
namespace {

nb::object config_class() { return nb::module_::import_("kvattn._config").attr("CacheConfig"); }

}  // namespace

CacheConfig to_config(nb::handle config) {
  if (config.is_none()) return {};
  if (!nb::isinstance<nb::str>(config) && !nb::isinstance(config, config_class())) {
    refuse("config is a ", type_text(config), "; it must be a CacheConfig, its text, or None");
  }
  const auto text = nb::cast<nb::bytes>(nb::str(config).attr("encode")());
  return CacheConfig::parse({text.c_str(), text.size()});
}

nb::object to_python(const CacheConfig& config) {
  return config_class().attr("parse")(config.to_string());
}

void bind_config(nb::module_& module) {
  using namespace nb::literals;
  module.def("_config_text", [](nb::handle config) { return to_config(config).to_string(); });
  module.def(
      "_resolve_config",
      [](nb::handle config, nb::handle defaults, Index heads, Index key_dim,
         std::optional<Index> value_dim) {
        const Shape shape = to_shape(heads, key_dim, value_dim);
        return to_config(config).resolve(to_config(defaults), shape).to_string();
      },
      "config"_a, "defaults"_a.none(), "heads"_a, "key_dim"_a, "value_dim"_a.none());
}

}  // namespace kvattn::python
