// The C interface's tensors, requests, options and formats, as the library's own.
#pragma once

#include <kvattn/kvattn.hpp>

#include "pointers.hpp"

namespace kvattn::c {

/// A tensor that has been checked, with every default filled in.
struct Tensor {
  Rows item;
  Index items;
  Index item_stride;
};

Tensor to_tensor(const char* name, const kvattn_tensor* pointer);

/// The tokens of all its items.
Rows to_rows(const char* name, const kvattn_tensor* pointer);

/// The same for keys or values, which may be left out.
inline Rows to_optional_rows(const char* name, const kvattn_tensor* pointer) {
  return pointer == nullptr ? Rows{} : to_rows(name, pointer);
}

/// It refuses the usual way of overlapping an input, which is to work in place.
inline Rows to_outputs(const kvattn_tensor* pointer, std::initializer_list<const void*> inputs) {
  const Rows outputs = to_rows("outputs", pointer);
  for (const void* const input : inputs) {
    if (input == outputs.data && input != nullptr && outputs.tokens > 0) {
      fail({"the outputs start at the address of an input; they must overlap none"});
    }
  }
  return outputs;
}

std::vector<Request> to_batch(const kvattn_request* requests, Index count);

/// The `queries` tell the lengths of its arrays.
Options to_options(const kvattn_options* pointer, const ConstRows& queries);

inline CacheConfig to_config(const char* format) {
  return format == nullptr ? CacheConfig{} : CacheConfig::parse(format);
}

/// A field that is 0 or 1.
inline bool to_flag(const char* name, std::int32_t value) {
  if (value != 0 && value != 1) fail({name, " is ", value, "; it must be 0 or 1"});
  return value == 1;
}

}  // namespace kvattn::c
