#include "source.hpp"

#include "config.hpp"

namespace kvattn::python {
namespace {

/// The kernels read no store backwards, so a NumPy array with a negative stride is copied.
Tensor store_tensor(const char* name, nb::handle object, Access access) {
  Tensor tensor(name, object, access);
  for (Index axis = 0; axis < tensor.axes(); ++axis) {
    if (tensor.stride(axis) >= 0) continue;
    if (access == Access::write) refuse(name, " have a negative stride, so they cannot be written");
    return {name, object.attr("copy")()};
  }
  return tensor;
}

auto view_store(const Tensor& tensor) {
  void* const data = tensor.data();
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

/// The memory of a tensor that is [page][bytes], from its first page to the end of its last.
std::span<std::byte> span_of_pages(const Tensor& pages, Index bytes) {
  if (!pages.is_bytes()) pages.refuse_type("uint8");
  if (pages.axes() != 2 || pages.length(0) == 0 || pages.length(1) < bytes) {
    pages.refuse_shape("[page][bytes], with pages of at least ", bytes, " bytes");
  }
  const Index last = pages.length(0) - 1;
  if (pages.stride(1) != 1 || (last > 0 && pages.stride(0) < pages.length(1))) {
    refuse(pages.name(), " must be pages that are each contiguous, and follow one another");
  }
  return {static_cast<std::byte*>(pages.data()),
          static_cast<std::size_t>(last * pages.stride(0) + pages.length(1))};
}

}  // namespace

Source::Source(const char* name, nb::handle object, Access access) {
  if (access == Access::read && nb::try_cast(object, cache_) && cache_ != nullptr) {
    value_dim_ = cache_->shape.value_dim;
    return;
  }
  if (nb::isinstance(object, classes().view)) {
    read_view(object, access);
  } else if (nb::isinstance(object, classes().paged_view)) {
    read_pages(object, access);
    for (const char* const list : {"lengths", "tables"}) {
      const nb::object given = object.attr(list);
      if (!given.is_none() && read_numbers(list, given).size() > 0) continue;
      refuse("set view.", list, " before each step, for one or more sequences");
    }
  } else {
    refuse(name, " is a ", type_text(object), "; it must be ",
           access == Access::read ? "a DenseCache, a PagedCache, " : "", "a View or a PagedView");
  }
  read_sequences(object);
}

void Source::check_pages(nb::handle view) { Source().read_pages(view, Access::read); }

void Source::read_view(nb::handle object, Access access) {
  view_.keys =
      view_store(keys_.emplace(store_tensor("the view's keys", object.attr("keys"), access)));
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
    view_.values = view_store(values_.emplace(store_tensor("the view's values", values, access)));
    value_dim_ = values_->length(values_->axes() - 1);
  }
}

void Source::read_pages(nb::handle object, Access access) {
  const auto number = [&](const char* name) { return to_index(name, object.attr(name)); };
  const CacheConfig config = to_config(object.attr("_config_text"));
  const Shape shape{number("heads"), number("key_dim"),
                    object.attr("value_dim").is_none() ? 0 : number("value_dim")};
  PagePool pool{.page_size = number("page_size")};
  const PageBytes bytes = page_bytes(config, shape, pool.page_size);
  const Tensor& keys = keys_.emplace("the view's keys", object.attr("keys"), access);
  pool.keys = span_of_pages(keys, bytes.keys);
  pool.pages = keys.length(0);
  bool is_packed = pool.pages == 1 || keys.stride(0) == bytes.keys;
  if (bytes.values > 0) {
    const Tensor& values = values_.emplace("the view's values", object.attr("values"), access);
    pool.values = span_of_pages(values, bytes.values);
    if (values.length(0) != pool.pages) values.refuse_shape(pool.pages, " pages, as the keys are");
    is_packed = is_packed && (pool.pages == 1 || values.stride(0) == bytes.values);
    if (!is_packed && values.stride(0) != keys.stride(0)) {
      refuse("the view's pages of keys are ", keys.stride(0), " bytes apart, and those of values ",
             values.stride(0), "; they must be equally far apart, or both without gaps");
    }
  } else if (!object.attr("values").is_none()) {
    refuse("the view's format stores no values of their own; pass None for them");
  }
  pool.stride = is_packed ? 0 : keys.stride(0);
  view_ = paged_view(config, shape, pool);
  const Index dim = shape.value_dim == 0 ? shape.key_dim : shape.value_dim;
  value_dim_ = config.no_values.value_or(false) ? 0 : dim;
}

void Source::read_sequences(nb::handle object) {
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

std::optional<Index> Source::packed_tokens() const {
  if (!keys_ || keys_->axes() != 3 || !lengths_.empty()) return {};
  return keys_->length(0);
}

std::vector<const Tensor*> Source::tensors() const {
  std::vector<const Tensor*> all;
  if (keys_) all.push_back(&*keys_);
  if (values_) all.push_back(&*values_);
  return all;
}

}  // namespace kvattn::python
