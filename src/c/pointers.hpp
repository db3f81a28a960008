// Checked reading of what a C caller points to: handles, arrays, and structs of any release.
#pragma once

#include <kvattn/kvattn.h>
#include <kvattn/core/error.hpp>

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace kvattn::c {

using detail::check_range;
using detail::fail;

/// No array or struct is taken to be larger, so that a count that is garbage is refused unread.
inline constexpr Index most_elements = INT32_MAX;
inline constexpr Index most_struct_bytes = 4096;

template <class T>
KVATTN_INLINE T& needed(const char* name, T* pointer) {
  if (pointer == nullptr) fail({name, " is null; it must point to something"});
  return *pointer;
}

/// Where a new handle goes. That is null until the call has succeeded.
template <class Handle>
Handle*& cleared(const char* name, Handle** pointer) {
  return needed(name, pointer) = nullptr;
}

template <class T>
std::span<T> array_of(const char* name, T* first, Index count) {
  if (count < 0 || count > most_elements) {
    fail({"the count of ", name, " is ", count, "; it must be from 0 to ", most_elements});
  }
  if (first == nullptr && count > 0) fail({name, " is null, but its count is ", count});
  return {first, static_cast<std::size_t>(count)};
}

/// A struct that is not of this release must be of a later one, and use none of its new fields.
/// Once a struct has grown, its earlier sizes are to be accepted here, and filled up with zeros.
KVATTN_COLD KVATTN_NOINLINE inline void check_later_struct(const char* name, const void* given,
                                                           Index size, Index own_size) {
  if (size < own_size || size > most_struct_bytes || size % Index{alignof(std::int64_t)} != 0) {
    fail(
        {"the struct_size of ", name, " is ", size, "; set it to the struct's sizeof, ", own_size});
  }
  const auto* const bytes = static_cast<const unsigned char*>(given);
  if (std::any_of(bytes + own_size, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail({"the struct_size of ", name, " is ", size, ", and it sets fields beyond the ", own_size,
          " bytes that libkvattn ", kvattn_version(), " knows; use a newer library"});
  }
}

template <class Struct>
KVATTN_INLINE const Struct& checked(const char* name, const Struct* pointer) {
  const Struct& given = needed(name, pointer);
  if (given.struct_size != sizeof given) [[unlikely]] {
    check_later_struct(name, pointer, given.struct_size, sizeof given);
  }
  if constexpr (requires { given.reserved; }) {
    if (given.reserved != 0) fail({"the field `reserved` of ", name, " is set; it must be 0"});
  }
  return given;
}

/// Converts an array of structs, which lie as far apart as the caller's release has them.
template <class Struct, class Convert>
auto convert_all(const char* name, const Struct* first, Index count, Convert convert) {
  std::vector<decltype(convert(*first))> all;
  if (array_of(name, first, count).empty()) return all;
  const Index size = checked(name, first).struct_size;
  all.reserve(static_cast<std::size_t>(count));
  for (Index i = 0; i < count; ++i) {
    const auto* const own =
        reinterpret_cast<const Struct*>(reinterpret_cast<const std::byte*>(first) + i * size);
    if (own->struct_size != size) {
      fail({"the struct_size of ", name, "[", i, "] is ", own->struct_size,
            "; it must be that of the first, ", size});
    }
    all.push_back(convert(checked(name, own)));
  }
  return all;
}

}  // namespace kvattn::c
