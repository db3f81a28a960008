#include "layer_specs.hpp"

#include <nanobind/stl/optional.h>

#include "config.hpp"

namespace kvattn::python {
namespace {

using namespace nb::literals;

/// A LayerSpec, with what Python needs to know of it.
struct Spec {
  LayerSpec spec;
  std::string call;  // its repr
  LayerShape shape = {};
  std::optional<CacheConfig> config = {};
  std::optional<Index> owner = {};
};

Spec make_spec(nb::handle given, Index heads, Index key_dim, std::optional<Index> value_dim,
               std::optional<Index> window, Index keep_first, Index slack) {
  Shape shape = to_shape(heads, key_dim, value_dim);
  const CacheConfig config = to_config(given).resolve(shape);
  const LayerSpec spec = layer_spec(config, shape, {window.value_or(0), keep_first, slack});
  if (shape.value_dim == 0) shape.value_dim = key_dim;
  const nb::str form(
      "layer_spec({!r}, heads={}, key_dim={}, value_dim={}, window={}, keep_first={}, slack={})");
  const nb::str call =
      form.format(to_python(config), heads, key_dim, shape.value_dim, window, keep_first, slack);
  return {spec, call.c_str(), {shape}, config};
}

Spec with_index(Spec layer, nb::handle given, Index key_dim, Index pool) {
  if (!layer.config) refuse("only a layer from layer_spec can have index keys");
  if (layer.shape.index_dim > 0) refuse("the layer has index keys already");
  const CacheConfig config = to_config(given);
  layer.spec = layer.spec.with_index(config, key_dim, pool);
  layer.shape = {layer.shape.shape, key_dim, pool};
  layer.call += nb::str(".with_index({!r}, key_dim={}, pool={})")
                    .format(to_python(config), key_dim, pool)
                    .c_str();
  return layer;
}

}  // namespace

Specs::Specs(nb::handle layers) {
  if (!nb::hasattr(layers, "__iter__")) {
    refuse("layers is a ", type_text(layers), "; it must be a list with a spec for each layer");
  }
  for (const nb::handle layer : layers) {
    const Spec* spec = nullptr;
    if (!nb::try_cast(layer, spec) || spec == nullptr) {
      refuse("a layer is a ", type_text(layer),
             "; make it with layer_spec, reader_spec or state_spec");
    }
    all.push_back(spec->spec);
    const auto owner = static_cast<std::size_t>(spec->owner.value_or(-1));
    shapes.push_back(owner < shapes.size() ? LayerShape{shapes[owner].shape} : spec->shape);
  }
}

void bind_layer_specs(nb::module_& module) {
  nb::class_<Spec>(module, "LayerSpec",
                   "A layer of a ModelCache, from layer_spec, reader_spec or state_spec.",
                   nb::is_final())
      .def_prop_ro(
          "config",
          [](const Spec& self) { return self.config ? to_python(*self.config) : nb::none(); },
          "Its CacheConfig, with every choice spelled out, or None if it stores no keys.")
      .def("with_index", with_index, "config"_a = nb::none(), nb::kw_only(), "key_dim"_a,
           "pool"_a = 1,
           "The same layer with an indexer's keys, which have one head and no values. Each stands "
           "for a `pool` of tokens.")
      .def("__repr__", [](const Spec& self) { return to_python(self.call); })
      .attr("__module__") = "kvattn";
  module.def("layer_spec", make_spec, "config"_a = nb::none(), nb::kw_only(), "heads"_a,
             "key_dim"_a, "value_dim"_a = nb::none(), "window"_a = nb::none(), "keep_first"_a = 0,
             "slack"_a = 0,
             "A layer of attention. With a `window`, a sequence keeps only so many of its last "
             "tokens, its `keep_first` tokens, and `slack` more (at least 64) for rolling back.");
  module.def(
      "reader_spec",
      [](Index owner) {
        return Spec{.spec = reader_spec(owner),
                    .call = "reader_spec(" + std::to_string(owner) + ")",
                    .owner = owner};
      },
      "owner"_a, "A layer that stores nothing, and attends to the keys of an earlier one.");
  module.def(
      "state_spec",
      [](Index bytes) {
        return Spec{state_spec(bytes), "state_spec(" + std::to_string(bytes) + ")"};
      },
      "bytes"_a, "A recurrent layer, which has so many opaque bytes for each sequence.");
}

}  // namespace kvattn::python
