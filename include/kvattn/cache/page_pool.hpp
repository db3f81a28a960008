// Pages in the library's layouts, for an engine that allocates them itself.
#pragma once

#include <kvattn/cache/paged_cache.hpp>
#include <kvattn/view/guard.hpp>

namespace kvattn {

/// The bytes in one page of one layer, scales included. Each size is a multiple of `alignment`.
struct PageBytes {
  Index keys = 0;
  Index values = 0;
  Index alignment = 0;
};

/// The caller's memory for one layer's pages. It need not be initialized.
struct PagePool {
  std::span<std::byte> keys = {};    // must cover all pages, and may be longer
  std::span<std::byte> values = {};  // unused with `SharedWithKeys` or `NoValues`
  Index pages = 0;
  Index page_size = 64;
  /// The bytes from one page to the next, in both spans. 0 means that pages are contiguous.
  Index stride = 0;
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

inline PageBytes bytes_of_page(const StoreSpec& keys, const StoreSpec& values, const Shape& shape,
                               Index page_size) {
  if (!is_slot_outermost(keys.layout) || !is_slot_outermost(values.layout)) {
    fail({"the layout of the ", is_slot_outermost(keys.layout) ? "values" : "keys",
          " scatters a page; it must be Tiled, or an order that starts with axis 0"});
  }
  if (keys.info->exact.size() + values.info->exact.size() > 0) {
    fail({name_exact_store(*keys.info, *values.info),
          " cannot lie in the caller's pages; a PagedCache keeps their f16 tail"});
  }
  check_page_size("page_size", page_size);
  const PlacedLayer page = place_paged(keys, values, shape, {1, page_size});
  return {page.keys.bytes(), page.value_bytes(), cache_line};
}

/// Returns the range of the pages' addresses.
inline Range view_pages(const char* name, const PlacedStore& placed, std::span<std::byte> memory,
                        const PagePool& pool, WritableStoreView& view) {
  const Index bytes = placed.bytes() / pool.pages;
  const Index stride = pool.stride == 0 ? bytes : pool.stride;
  if (stride < bytes || stride % cache_line != 0) {
    fail({"pool.stride is ", stride, "; it must be a multiple of ", cache_line, ", and at least ",
          bytes, ", the bytes of a page of ", name});
  }
  const Index needed = checked_product(stride, pool.pages - 1) + bytes;
  if (std::ssize(memory) < needed) {
    fail({"pool.", name, " has ", memory.size(), " bytes; ", pool.pages, " pages need ", needed});
  }
  const Index start = address_of(memory.data());
  if (start % cache_line != 0) {
    fail({"pool.", name, " starts ", start % cache_line, " bytes past a multiple of ", cache_line,
          "; it must be aligned to that"});
  }
  view = placed.view_at(memory.data());
  view.addressing.codes.slot = view.addressing.scales.slot = stride;
  view.guard = &caller_memory_guard;
  view.needs_tables = true;
  return {start, start + needed};
}

inline WritableCacheView view_pool(const StoreSpec& keys, const StoreSpec& values,
                                   const Shape& shape, const PagePool& pool) {
  const PageBytes bytes = bytes_of_page(keys, values, shape, pool.page_size);
  check_range("pool.pages", pool.pages, 1, INT32_MAX);
  const PlacedLayer layer = place_paged(keys, values, shape, {pool.pages, pool.page_size});
  WritableCacheView view;
  const Range key_range = view_pages("keys", layer.keys, pool.keys, pool, view.keys);
  if (layer.shares_keys) {
    view.values = layer.values_in(view.keys);
    view.values.kernels = values.kernels;
    return view;
  }
  const Range value_range = view_pages("values", layer.values, pool.values, pool, view.values);
  if (key_range.within(value_range).empty()) return view;
  // The two ranges may overlap only if key pages and value pages interleave.
  const Index stride = greater(1, pool.stride);
  const Index apart = ((value_range.first - key_range.first) % stride + stride) % stride;
  if (apart < bytes.keys || apart + bytes.values > stride) {
    fail({"the pages of pool.keys and pool.values overlap; each needs its own ", bytes.keys,
          " and ", bytes.values, " bytes"});
  }
  return view;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// The size of a page, exactly as a `PagedCache` has it. Both layouts must have the slot axis
/// outermost, as `Tiled` does. Throws ArgumentError.
template <detail::StoreType Keys, detail::ValueStoreType Values = Keys>
PageBytes page_bytes(const Shape& shape, Index page_size) {
  return detail::bytes_of_page(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape,
                               page_size);
}

/// Views the caller's pool of pages. Set the view's `lengths` and `tables` before each step. Throws
/// ArgumentError if the pool is too small or misaligned. The library does not track which pages are
/// shared; to copy a page, copy its bytes.
template <detail::StoreType Keys, detail::ValueStoreType Values = Keys>
WritableCacheView paged_view(const Shape& shape, const PagePool& pool) {
  return detail::view_pool(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape, pool);
}

}  // namespace kvattn::inline KVATTN_ABI
