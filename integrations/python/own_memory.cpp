// page_bytes, paged_view and write, for an engine that keeps its own memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "config.hpp"
#include "requests.hpp"
#include "source.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

nb::object page_bytes_call(nb::handle config, Index heads, Index key_dim,
                           std::optional<Index> value_dim, Index page_size) {
  const PageBytes bytes =
      page_bytes(to_config(config), to_shape(heads, key_dim, value_dim), page_size);
  return classes().page_bytes(bytes.keys, bytes.values, bytes.alignment);
}

nb::object paged_view_call(nb::handle config, nb::handle keys, nb::handle values, Index heads,
                           Index key_dim, std::optional<Index> value_dim, Index page_size) {
  // As in a cache of small pages, a hint's keys are f16.
  const CacheConfig chosen = paged_cache_config(
      to_config(config), to_shape(heads, key_dim, value_dim), {.pages = 1, .page_size = 16});
  nb::object view =
      classes().paged_view(chosen.to_string(), keys, values, heads, key_dim, value_dim, page_size);
  Source::check_pages(view);
  return view;
}

void write_call(nb::handle view, nb::handle batch, nb::handle keys, nb::handle values) {
  refuse_if_watched("write to a view", "write outside the traced function, or use a cache");
  const Source target("view", view, Access::write);
  const NewTokens tokens(keys, values, {.value_dim = target.value_dim()});
  const Requests requests(batch, tokens.keys);
  for (const Tensor* const stored : target.tensors()) {
    for (const Tensor* const given : tokens.tensors()) given->check_apart(*stored);
  }
  const Threads threads;
  const Locks locks(nullptr, Access::read);
  write(target.writable(), requests.all(), tokens.key_rows, tokens.value_rows, threads);
}

}  // namespace

void bind_own_memory(nb::module_& module) {
  using namespace nb::literals;
  module.def("page_bytes", page_bytes_call, "config"_a = nb::none(), nb::kw_only(), "heads"_a,
             "key_dim"_a, "value_dim"_a = nb::none(), "page_size"_a,
             R"(The bytes in one page of one layer, for an engine that allocates pages itself.

Such pages have no room for the f16 tokens of by-channel keys or of the compact formats, which are
refused. So a hint such as "u8" gives f16 keys.)");
  module.def("paged_view", paged_view_call, "config"_a.none(), "keys"_a.none(), "values"_a.none(),
             nb::kw_only(), "heads"_a, "key_dim"_a, "value_dim"_a = nb::none(), "page_size"_a,
             R"(Views your own pages, for write and attend. They need not be initialized.

Args:
    keys: uint8, as [page][bytes], with the size and the alignment that page_bytes gives.
    values: The same, or None if the format stores none. Pages may lie apart, as when those of keys
        and of values alternate, if both are equally far apart.)");
  module.def("write", write_call, "view"_a.none(), "batch"_a.none(), "keys"_a.none(),
             "values"_a = nb::none(),
             R"(Stores each request's rows in a View or a PagedView, as its sequence's last tokens.

The view's lengths count them already. An error, as for NaN or infinity, leaves the view as it was.
It takes no lock, and does not check that the new tokens have slots of their own.)");
}

}  // namespace kvattn::python
