// What the methods of all caches share. `Self` is a `Lockable` with a member `cache`.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "shared_cache.hpp"

namespace kvattn::python {

/// Wraps a cache's member function in a lock: a shared one if it is const, else an exclusive one.
template <class Self, class Result, class Base, class... Arguments>
auto locking(Result (Base::*member)(Arguments...) const) {
  return [member](Self& self, Arguments... arguments) {
    const Locks locks(&self, Access::read);
    return (self.cache.*member)(arguments...);
  };
}

template <class Self, class Result, class Base, class... Arguments>
auto locking(Result (Base::*member)(Arguments...)) {
  return [member](Self& self, Arguments... arguments) {
    const Locks locks(&self, Access::write);
    return (self.cache.*member)(arguments...);
  };
}

/// `call(self, sequence, first, kept)`, as a method that takes any list of positions.
template <class Self, class Call>
auto with_positions(Call call) {
  return [call](Self& self, Index sequence, Index first, nb::handle positions) {
    const std::vector<Index> kept = copy_list<Index>("positions", positions);
    return call(self, sequence, first, kept);
  };
}

using TensorPair = std::pair<nb::object, nb::object>;

/// The end of the tokens to read, which by default is the sequence's.
template <class Self>
Index end_of_read(Self& self, Index sequence, Index first, std::optional<Index> end) {
  const Index length = locking<Self>(&decltype(Self::cache)::length)(self, sequence);
  if (first < 0 || first > end.value_or(length) || end > length) {
    refuse("cannot read the tokens from ", first, " up to ", end.value_or(length), "; sequence ",
           sequence, " holds ", length);
  }
  return end.value_or(length);
}

/// Has `read(keys, values)` fill the pair `out`, or new arrays, while the cache is locked.
template <class Self, class Read>
TensorPair read_rows(Self& self, const Shape& shape, Index sequence, Index first,
                     std::optional<Index> end, const std::optional<TensorPair>& out, Read read) {
  for (;;) {
    const Index count = end_of_read(self, sequence, first, end) - first;
    const auto make = [&](Index dim) {
      return empty_like(nb::none(), {count, shape.heads, dim}, "float32");
    };
    const Tensor keys("out[0]", out ? out->first : make(shape.key_dim), Access::write);
    const Tensor values("out[1]", out ? out->second : make(shape.value_dim), Access::write);
    if (keys.is_batch() || (end && keys.length(0) != count)) {
      keys.refuse_shape("[token][head][dim], with a row for each token that is read");
    }
    values.check_shape({keys.length(0), shape.heads, shape.value_dim});
    values.check_apart(keys);
    const Rows key_rows = keys.rows();
    const Rows value_rows = shape.value_dim > 0 ? values.rows() : Rows();
    {
      const Locks locks(&self, Access::read);
      // Another thread may have shortened the sequence while the arrays were made.
      if (self.cache.length(sequence) < first + count) continue;
      read(key_rows, value_rows);
    }
    return {keys.object(), values.object()};
  }
}

inline void refuse_pickling(nb::handle /*cache*/) {
  throw nb::type_error("kvattn: a cache cannot be pickled; use save_prompt");
}

}  // namespace kvattn::python
