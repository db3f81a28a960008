#include "source.hpp"

namespace kvattn::python {
namespace {

/// The kernels read no store backwards, so a NumPy array with a negative stride is copied.
Tensor store_tensor(const char* name, nb::handle object) {
  Tensor tensor(name, object);
  for (Index axis = 0; axis < tensor.axes(); ++axis) {
    if (tensor.stride(axis) < 0) return {name, object.attr("copy")()};
  }
  return tensor;
}

auto view_store(const Tensor& tensor) {
  const void* const data = tensor.data();
  if (tensor.is_batch()) {
    return store_view<Order<0, 2, 1, 3>>(
        data, tensor.precision(),
        {tensor.length(0), tensor.length(1), tensor.length(2), tensor.length(3)},
        {tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)});
  }
  return store_view<Order<0, 1, 2, 3>>(data, tensor.precision(),
                                       {1, tensor.length(0), tensor.length(1), tensor.length(2)},
                                       {0, tensor.stride(0), tensor.stride(1), tensor.stride(2)});
}

}  // namespace

Source::Source(const char* name, nb::handle object) {
  if (nb::try_cast(object, cache_) && cache_ != nullptr) {
    value_dim_ = cache_->shape.value_dim;
  } else if (nb::isinstance(object, classes().view)) {
    read_view(object);
  } else {
    refuse(name, " is a ", type_text(object), "; it must be a DenseCache, a PagedCache or a View");
  }
}

void Source::read_view(nb::handle object) {
  view_.keys = view_store(keys_.emplace(store_tensor("the view's keys", object.attr("keys"))));
  const nb::object values = object.attr("values");
  const nb::object shared_dim = object.attr("value_dim");
  if (!values.is_none() && !shared_dim.is_none()) {
    refuse("a View takes either values, or the value_dim of values that lie within its keys");
  }
  if (!shared_dim.is_none()) {
    value_dim_ = to_index("value_dim", shared_dim);
    view_.values = shared_with_keys(view_.keys, value_dim_);
  } else if (values.is_none()) {
    view_.values = no_values(view_.keys);
  } else {
    view_.values = view_store(values_.emplace(store_tensor("the view's values", values)));
    value_dim_ = values_->length(values_->axes() - 1);
  }
  view_.lengths = lengths_ = copy_option<Index>("the view's lengths", object.attr("lengths"));
  if (const nb::object given = object.attr("tables"); !given.is_none()) {
    const Tensor tables = read_numbers("the view's tables", given);
    if (tables.axes() != 2 || tables.size() == 0 || tables.length(0) != std::ssize(lengths_)) {
      tables.refuse_shape("[sequence][page], with a row for each of the view's lengths");
    }
    tables_ = tables.copy<std::int32_t>();
    view_.tables = {.entries = tables_, .stride = tables.length(1)};
  }
}

std::vector<const Tensor*> Source::tensors() const {
  std::vector<const Tensor*> all;
  if (keys_) all.push_back(&*keys_);
  if (values_) all.push_back(&*values_);
  return all;
}

}  // namespace kvattn::python
