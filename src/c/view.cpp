// Writing and attention in the engine's own arrays and pages, for C.
#include "arguments.hpp"
#include "status.hpp"
#include "threads.hpp"

struct kvattn_view {
  kvattn::WritableCacheView stores;  // without lengths and tables
};

namespace kvattn::c {
namespace {

auto to_store(const char* name, const kvattn_tensor& given) {
  const Rows item = to_item(name, given);
  return store_view<Order<0, 1, 2, 3>>(
      const_cast<void*>(item.data), item.precision,
      {given_or(given.items, 1), item.tokens, item.heads, item.dim},
      {item_stride_of(name, given, item), item.token_stride, item.head_stride, item.dim_stride});
}

/// MLA's values lie wherever the keys do, so they must not claim another type or layout.
void check_latent(const kvattn_tensor& keys, const kvattn_tensor& values) {
  const Rows item = to_item("keys", keys);
  const auto agrees = [](Index stride, Index of_keys) { return stride == 0 || stride == of_keys; };
  const Index items = given_or(keys.items, 1);
  if (values.type != keys.type || values.tokens != keys.tokens || values.heads != keys.heads ||
      given_or(values.items, 1) != items || !agrees(values.dim_stride, item.dim_stride) ||
      (keys.heads > 1 && !agrees(values.head_stride, item.head_stride)) ||
      (keys.tokens > 1 && !agrees(values.token_stride, item.token_stride)) ||
      (items > 1 && !agrees(values.item_stride, item_stride_of("keys", keys, item)))) {
    fail({"the values start at the keys' address, as MLA's do, but have another type or layout; ",
          "only their dim may differ"});
  }
}

WritableCacheView view_arrays(const kvattn_tensor& keys, const kvattn_tensor& values) {
  WritableCacheView view{.keys = to_store("keys", keys)};
  const bool is_latent = values.data == keys.data && keys.data != nullptr;
  if (is_latent) check_latent(keys, values);
  view.values = is_latent ? shared_with_keys(view.keys, values.dim) : to_store("values", values);
  detail::check_view(view);
  return view;
}

Shape shape_of(const kvattn_pages& pages) { return {pages.heads, pages.key_dim, pages.value_dim}; }

Index page_size_of(const kvattn_pages& pages) {
  return given_or(pages.page_size, PagePool{}.page_size);
}

std::span<std::byte> to_memory(const char* name, void* first, Index bytes) {
  if (bytes < 0 || (first == nullptr && bytes > 0)) {
    fail({name, first == nullptr ? " is null, and" : "", " has ", bytes,
          " bytes; give the address and the size of its memory"});
  }
  return {static_cast<std::byte*>(first), detail::addressable(bytes)};
}

WritableCacheView with_tables(const kvattn_view* view, const kvattn_tables* tables) {
  WritableCacheView all = needed("view", view).stores;
  const kvattn_tables& given = checked("tables", tables);
  check_range("tables.sequences", given.sequences, 1, most_elements);
  check_range("tables.stride", given.stride, given.pages == nullptr ? 0 : 1, most_elements);
  all.lengths = array_of("tables.lengths", given.lengths, given.sequences);
  all.tables = {array_of("tables.pages", given.pages, given.sequences * given.stride),
                given.stride};
  return all;
}

}  // namespace
}  // namespace kvattn::c

namespace c = kvattn::c;

kvattn_status* kvattn_view_arrays(const kvattn_tensor* keys, const kvattn_tensor* values,
                                  kvattn_view** view) {
  return c::guarded([&] {
    kvattn_view*& result = c::cleared("view", view);
    const kvattn_tensor& given = c::checked("keys", keys);
    result = new kvattn_view{c::view_arrays(given, c::checked("values", values))};
  });
}

kvattn_status* kvattn_page_bytes(const kvattn_pages* pages, int64_t* keys, int64_t* values) {
  return c::guarded([&] {
    int64_t& key_bytes = c::needed("keys", keys);
    int64_t& value_bytes = c::needed("values", values);
    const kvattn_pages& given = c::checked("pages", pages);
    const kvattn::PageBytes bytes =
        kvattn::page_bytes(c::to_config(given.format), c::shape_of(given), c::page_size_of(given));
    key_bytes = bytes.keys;
    value_bytes = bytes.values;
  });
}

kvattn_status* kvattn_view_pages(const kvattn_pages* pages, kvattn_view** view) {
  static_assert(KVATTN_PAGE_ALIGNMENT == kvattn::detail::cache_line);
  return c::guarded([&] {
    kvattn_view*& result = c::cleared("view", view);
    const kvattn_pages& given = c::checked("pages", pages);
    const kvattn::PagePool pool{
        .keys = c::to_memory("pages.keys", given.keys, given.keys_bytes),
        .values = c::to_memory("pages.values", given.values, given.values_bytes),
        .pages = given.count,
        .page_size = c::page_size_of(given),
        .stride = given.stride};
    result =
        new kvattn_view{kvattn::paged_view(c::to_config(given.format), c::shape_of(given), pool)};
  });
}

void kvattn_view_free(kvattn_view* view) { delete view; }

kvattn_status* kvattn_write(const kvattn_view* view, const kvattn_tables* tables,
                            const kvattn_request* requests, int64_t request_count,
                            const kvattn_tensor* keys, const kvattn_tensor* values,
                            kvattn_threads* threads) {
  return c::guarded([&] {
    kvattn::write(c::with_tables(view, tables), c::to_batch(requests, request_count),
                  c::to_rows("keys", keys), c::to_optional_rows("values", values),
                  c::Threads(threads));
  });
}

kvattn_status* kvattn_attend(const kvattn_view* view, const kvattn_tables* tables,
                             const kvattn_request* requests, int64_t request_count,
                             const kvattn_tensor* queries, const kvattn_tensor* outputs,
                             const kvattn_options* options, kvattn_threads* threads) {
  return c::guarded([&] {
    const kvattn::Rows q = c::to_rows("queries", queries);
    const kvattn::Rows out = c::to_rows("outputs", outputs);
    c::check_apart(out, q);
    kvattn::attend(c::with_tables(view, tables), c::to_batch(requests, request_count), q, out,
                   c::to_options(options, q), c::Threads(threads));
  });
}
