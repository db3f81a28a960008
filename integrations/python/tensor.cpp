#include "tensor.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "watched.hpp"

namespace kvattn::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype half_type{static_cast<std::uint8_t>(Code::Float), 16, 1};
constexpr nb::dlpack::dtype bfloat_type{static_cast<std::uint8_t>(Code::Bfloat), 16, 1};

/// What nanobind is to import. For a plain torch tensor, that is its capsule, which is many times
/// quicker to get than through `__dlpack__`. It is None for a tensor that must not be used.
nb::object exporter_of(nb::handle object, Access access) {
  if (PyCapsule_CheckExact(object.ptr())) return nb::none();  // it could be used only once
  nb::object tensor = nb::borrow(object);
  if (!is_torch_tensor(tensor)) return tensor;
  const Torch* const torch = loaded_torch();
  if (nb::bool_(tensor.attr("is_neg")())) return nb::none();
  if (nb::bool_(tensor.attr("requires_grad"))) {
    if (access == Access::write || needs_gradient(tensor)) restart_as_operator();
    tensor = tensor.attr("detach")();
  }
  // Autograd may have saved the tensor, and must learn that it changes.
  if (access == Access::write) {
    torch->module.attr("autograd").attr("graph").attr("increment_version")(tensor);
  }
  try {
    return tensor.type().is(torch->tensor_type) ? torch->to_dlpack(tensor)
                                                : tensor.attr("__dlpack__")();
  } catch (const nb::python_error&) {
    return nb::none();
  }
}

nb::ndarray<nb::ro> import_array(nb::handle exporter, Access access) {
  nb::ndarray<nb::ro, nb::device::cpu> readable;
  nb::ndarray<nb::device::cpu> writable;
  if (access == Access::read && nb::try_cast(exporter, readable, /*convert=*/false)) {
    return nb::ndarray<nb::ro>(readable);
  }
  if (access == Access::write && nb::try_cast(exporter, writable, /*convert=*/false)) {
    return nb::ndarray<nb::ro>(writable);
  }
  return {};
}

}  // namespace

Tensor::Tensor(const char* name, nb::handle object, Access access)
    : name_(name),
      object_(nb::borrow(object)),
      array_(import_array(exporter_of(object, access), access)) {
  if (!array_.is_valid()) {
    refuse(name, " ",
           nb::cast<std::string>(tensor_helper("flaw")(object, access == Access::write)));
  }
  if (size() == 0) return;
  if (array_.data() == nullptr) refuse(name, " has no memory; pass a plain tensor");
  if (reinterpret_cast<std::uintptr_t>(array_.data()) % array_.itemsize() != 0) {
    refuse(name, " is not aligned to the size of its elements; pass a copy");
  }
}

void* Tensor::data(Index offset) const {
  auto* const start = static_cast<std::byte*>(const_cast<void*>(array_.data()));
  return start + offset * static_cast<Index>(array_.itemsize());
}

bool Tensor::holds_rows() const {
  const nb::dlpack::dtype type = array_.dtype();
  return type == nb::dtype<float>() || type == half_type || type == bfloat_type;
}

Precision Tensor::precision() const {
  if (!holds_rows()) refuse_type("float32, float16 or bfloat16");
  if (array_.dtype() == half_type) return Precision::f16;
  return array_.dtype() == bfloat_type ? Precision::bf16 : Precision::f32;
}

bool Tensor::is_batch() const {
  if (axes() != 3 && axes() != 4) refuse_shape("[token][head][dim] or [batch][head][token][dim]");
  return axes() == 4;
}

Rows Tensor::rows() const {
  const Index token = is_batch() ? 2 : 0;
  const Index dim = axes() - 1;
  const Rows first = kvattn::rows(data(), precision(), length(token), length(1), length(dim),
                                  {stride(token), stride(1), stride(dim)});
  return is_batch() ? batch_of(first, length(0), stride(0)) : first;
}

std::span<const std::byte> Tensor::bytes() const {
  for (Index axis = axes(), packed = 1; axis-- > 0 && size() > 0; packed *= length(axis)) {
    if (length(axis) > 1 && stride(axis) != packed) refuse(name_, " must be contiguous");
  }
  return {static_cast<const std::byte*>(data()), array_.nbytes()};
}

std::span<float> Tensor::floats() const {
  if (array_.dtype() != nb::dtype<float>()) refuse_type("float32");
  return {static_cast<float*>(data()), bytes().size() / sizeof(float)};
}

/// Appends the elements to `copy` if their type is `From`, and returns whether it is. The tensor
/// must have at least one axis and one element.
template <class From, class T>
bool Tensor::copy_as(std::vector<T>& copy) const {
  if (array_.dtype() != nb::dtype<From>()) return false;
  const Index last = axes() - 1;
  const Index rows = size() / length(last);
  for (Index row = 0; row < rows; ++row) {
    Index start = 0;
    for (Index axis = last, rest = row; axis-- > 0; rest /= length(axis)) {
      start += rest % length(axis) * stride(axis);
    }
    const auto* const numbers = static_cast<const From*>(data(start));
    for (Index i = 0; i < length(last); ++i) {
      const From number = numbers[i * stride(last)];
      if constexpr (std::is_integral_v<T>) {
        if (!std::in_range<T>(number)) refuse(name_, " holds ", number, ", which exceeds int32");
      }
      copy.push_back(static_cast<T>(number));
    }
  }
  return true;
}

template <class T>
std::vector<T> Tensor::copy() const {
  std::vector<T> copy;
  copy.reserve(array_.size());
  if (size() == 0 || copy_as<std::int64_t>(copy) || copy_as<std::int32_t>(copy) ||
      copy_as<std::uint32_t>(copy) || copy_as<std::uint16_t>(copy)) {
    return copy;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (copy_as<float>(copy) || copy_as<double>(copy)) return copy;
    if (holds_rows()) {
      Tensor(name_, tensor_helper("as_float32")(object_)).copy_as<float>(copy);
      return copy;
    }
  }
  refuse_type(std::is_integral_v<T> ? "int32 or int64" : "a float type");
}

template std::vector<float> Tensor::copy() const;
template std::vector<std::int32_t> Tensor::copy() const;
template std::vector<Index> Tensor::copy() const;

/// Its first byte, and the one after its last.
std::pair<const void*, const void*> Tensor::bounds() const {
  Index first = 0;
  Index last = 0;
  for (Index axis = 0; axis < axes(); ++axis) {
    (stride(axis) < 0 ? first : last) += stride(axis) * (length(axis) - 1);
  }
  return {data(first), data(last + 1)};
}

void Tensor::check_apart(const Tensor& other) const {
  if (size() == 0 || other.size() == 0) return;
  const auto [first, end] = bounds();
  const auto [other_first, other_end] = other.bounds();
  if (std::less()(first, other_end) && std::less()(other_first, end)) {
    refuse(name_, " lies within the memory of ", other.name_, "; it needs memory of its own");
  }
}

bool Tensor::is_same(const Tensor& other) const {
  return data() == other.data() && array_.dtype() == other.array_.dtype() &&
         shape() == other.shape() &&
         std::equal(array_.stride_ptr(), array_.stride_ptr() + axes(), other.array_.stride_ptr());
}

void Tensor::check_shape(const std::vector<Index>& wanted) const {
  if (!std::equal(wanted.begin(), wanted.end(), array_.shape_ptr(), array_.shape_ptr() + axes())) {
    refuse_shape(shape_text(wanted));
  }
}

std::string Tensor::shape_text(const std::vector<Index>& shape) {
  return nb::str(nb::tuple(nb::cast(shape))).c_str();
}

void Tensor::refuse_type(const char* wanted) const {
  refuse(name_, " has type ", nb::str(nb::getattr(object_, "dtype", object_.type())).c_str(),
         "; it must be ", wanted);
}

NewTokens::NewTokens(nb::handle key_object, nb::handle value_object, const Shape& layer)
    : keys("keys", key_object), key_rows(keys.rows()) {
  if (value_object.is_none()) return;
  value_rows = values.emplace("values", value_object).rows();
  if (layer.value_dim == 0 && value_rows.dim > 0) {
    refuse("values are given, but the cache has no values; pass the keys alone");
  }
  std::vector<Index> shape = keys.shape();
  shape.back() = layer.value_dim;
  values->check_shape(shape);
  if (layer.value_dim == 0) value_rows = {};  // as `read` gives them
}

nb::object empty_like(nb::handle model, const std::vector<Index>& shape, const char* type) {
  return tensor_helper("empty_like")(model, shape,
                                     type == nullptr ? nb::none() : nb::object(nb::str(type)));
}

std::vector<float> copy_by_row(const Tensor& numbers, const Tensor& rows) {
  std::vector<Index> shape = rows.shape();
  shape.pop_back();
  numbers.check_shape(shape);
  if (!rows.is_batch()) return numbers.copy<float>();
  return Tensor(numbers.name(), numbers.object().attr("swapaxes")(1, 2)).copy<float>();
}

Tensor read_numbers(const char* name, nb::handle numbers) {
  return {name, tensor_helper("as_tensor")(name, numbers)};
}

}  // namespace kvattn::python
