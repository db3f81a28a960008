// The caller's tensors, read in place through DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "calls.hpp"

namespace kvattn::python {

enum class Access { read, write };

/// It keeps the tensor's memory alive, and so is made and destroyed with the GIL. Whatever is wrong
/// with a tensor is an ArgumentError that starts with its `name`.
class Tensor {
 public:
  Tensor(const char* name, nb::handle object, Access access = Access::read);

  const char* name() const { return name_; }
  const nb::object& object() const { return object_; }
  Index axes() const { return static_cast<Index>(array_.ndim()); }
  Index length(Index axis) const { return array_.shape_ptr()[axis]; }
  Index stride(Index axis) const { return array_.stride_ptr()[axis]; }
  std::vector<Index> shape() const { return {array_.shape_ptr(), array_.shape_ptr() + axes()}; }
  Index size() const { return static_cast<Index>(array_.size()); }
  /// Where element number `offset` starts. Write there only with `Access::write`.
  void* data(Index offset = 0) const;

  bool is_bool() const { return array_.dtype() == nb::dtype<bool>(); }
  bool is_bytes() const { return array_.dtype() == nb::dtype<std::uint8_t>(); }
  /// Whether its type is one that has a `precision`.
  bool holds_rows() const;
  Precision precision() const;

  /// Whether it is [batch][head][token][dim]. If not, it must be [token][head][dim].
  bool is_batch() const;
  Rows rows() const;
  /// The tokens of all its items.
  Index tokens() const { return is_batch() ? length(0) * length(2) : length(0); }

  /// Its elements in place, which must be contiguous.
  std::span<const std::byte> bytes() const;

  /// The same for float32.
  std::span<float> floats() const;

  /// A packed copy of its numbers, for T of float, int32 or Index. The library checks such lists
  /// once, and another thread could change the tensor afterwards.
  template <class T>
  std::vector<T> copy() const;

  /// Whether the two have the very same elements.
  bool is_same(const Tensor& other) const;

  void check_shape(const std::vector<Index>& wanted) const;

  /// Refuses a tensor that is written to, if its memory reaches into that of the `other`.
  void check_apart(const Tensor& other) const;

  [[noreturn]] void refuse_type(const char* wanted) const;

  /// "has shape (2, 3)", and then what it must be.
  template <class... Pieces>
  [[noreturn]] void refuse_shape(const Pieces&... wanted) const {
    refuse(name_, " has shape ", shape_text(shape()), "; it must be ", wanted...);
  }

 private:
  static std::string shape_text(const std::vector<Index>& shape);
  std::pair<const void*, const void*> bounds() const;
  template <class From, class T>
  bool copy_as(std::vector<T>& copy) const;

  const char* name_;
  nb::object object_;
  nb::ndarray<nb::ro> array_;
};

/// The keys and values that a call appends. Values that a cache does not store are None.
struct NewTokens {
  NewTokens(nb::handle key_object, nb::handle value_object, const Shape& layer);

  std::vector<const Tensor*> tensors() const {
    if (!values) return {&keys};
    return {&keys, &*values};
  }

  Tensor keys;
  std::optional<Tensor> values;
  ConstRows key_rows;
  ConstRows value_rows;
};

/// A new tensor of the same kind as `model`: torch's, or else NumPy's. It has the named `type`, or
/// else the model's.
nb::object empty_like(nb::handle model, const std::vector<Index>& shape,
                      const char* type = nullptr);

/// A packed copy, as [token][head], of a tensor that has a number for each of the `rows`.
std::vector<float> copy_by_row(const Tensor& numbers, const Tensor& rows);

/// Reads a tensor, or any sequence of numbers.
Tensor read_numbers(const char* name, nb::handle numbers);

/// The same as `Tensor::copy`, for a tensor or a sequence of one axis. None gives no numbers.
template <class T>
std::vector<T> copy_list(const char* name, nb::handle numbers) {
  if (numbers.is_none()) return {};
  const Tensor tensor = read_numbers(name, numbers);
  if (tensor.axes() != 1) tensor.refuse_shape("a list of numbers");
  return tensor.copy<T>();
}

/// The same, but refuses an empty list, which the library would take for an option left out.
template <class T>
std::vector<T> copy_option(const char* name, nb::handle numbers) {
  std::vector<T> list = copy_list<T>(name, numbers);
  if (list.empty() && !numbers.is_none()) refuse(name, " is empty; to leave it out, pass None");
  return list;
}

}  // namespace kvattn::python
