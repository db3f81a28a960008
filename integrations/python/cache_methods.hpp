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

/// Which rows to read. Each stands for a `pool` of the sequence's tokens.
struct RowsToRead {
  Index sequence;
  Index first;
  std::optional<Index> end;  // by default the sequence's
  Index pool = 1;

  template <class Self>
  Index count(Self& self) const {
    const Index length = locking<Self>(&decltype(Self::cache)::length)(self, sequence) / pool;
    if (first < 0 || first > end.value_or(length) || end > length) {
      refuse("cannot read the ", pool > 1 ? "pools" : "tokens", " from ", first, " up to ",
             end.value_or(length), "; sequence ", sequence, " holds ", length);
    }
    return end.value_or(length) - first;
  }
};

/// Has `read(keys, values)` fill the pair `out`, or new arrays, while the cache is locked. Without
/// values, the pair's second may be None.
template <class Self, class Read>
TensorPair read_rows(Self& self, const Shape& shape, const RowsToRead& wanted,
                     const std::optional<TensorPair>& out, Read read) {
  const auto make = [&](Index count, Index dim) {
    return empty_like(nb::none(), {count, shape.heads, dim}, "float32");
  };
  const bool has_values = shape.value_dim > 0;
  const bool makes_values = !out || (!has_values && out->second.is_none());
  for (;;) {
    const Index count = wanted.count(self);
    const Tensor keys("out[0]", out ? out->first : make(count, shape.key_dim), Access::write);
    if (keys.is_batch() || (wanted.end && keys.length(0) != count)) {
      keys.refuse_shape("[token][head][dim], with a row for each token that is read");
    }
    const Tensor values("out[1]",
                        makes_values ? make(keys.length(0), shape.value_dim) : out->second,
                        Access::write);
    values.check_shape({keys.length(0), shape.heads, shape.value_dim});
    values.check_apart(keys);
    const Rows key_rows = keys.rows();
    const Rows value_rows = has_values ? values.rows() : Rows();
    {
      const Locks locks(&self, Access::read);
      // Another thread may have shortened the sequence while the arrays were made.
      if (self.cache.length(wanted.sequence) / wanted.pool < wanted.first + count) continue;
      read(key_rows, value_rows);
    }
    return {keys.object(), values.object()};
  }
}

inline void refuse_pickling(nb::handle /*cache*/) {
  throw nb::type_error("kvattn: a cache cannot be pickled; use save_prompt");
}

}  // namespace kvattn::python
