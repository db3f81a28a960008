#include "requests.hpp"

#include <algorithm>

namespace kvattn::python {
namespace {

/// A bias of three axes, from element `offset` of a tensor that may have more.
Bias view_bias(const Tensor& tensor, Index offset, Index queries, Index query_axis) {
  const Index key_axis = tensor.axes() - 1;
  const BiasStrides strides{tensor.stride(query_axis), tensor.stride(1), tensor.stride(key_axis)};
  const void* const data = tensor.data(offset);
  const Index heads = tensor.length(1);
  const Index keys = tensor.length(key_axis);
  if (tensor.is_bool()) return bias<bool>(data, queries, heads, keys, strides);
  if (!tensor.holds_rows()) {
    tensor.refuse_type("bool for a mask, or float32, float16 or bfloat16 for a bias");
  }
  return bias(data, tensor.precision(), queries, heads, keys, strides);
}

Index index_field(nb::handle object, const char* name) { return to_index(name, object.attr(name)); }

std::optional<Index> optional_field(nb::handle object, const char* name) {
  const nb::object value = object.attr(name);
  return value.is_none() ? std::nullopt : std::optional(to_index(name, value));
}

std::vector<Index> starts_field(nb::handle object, const char* name) {
  std::vector<Index> starts = copy_list<Index>(name, object.attr(name));
  if (starts.empty() || starts[0] != 0 || !std::ranges::is_sorted(starts)) {
    refuse(name, " must start with 0 and never fall, and its last number is the total");
  }
  return starts;
}

Tensor entries_of(nb::handle selection) {
  if (!nb::isinstance(selection, classes().selection)) {
    refuse("selection is a ", type_text(selection), "; it must be a kvattn.Selection");
  }
  return read_numbers("selection.entries", selection.attr("entries"));
}

void check_queries(const Tensor& entries, Index queries) {
  if (entries.length(0) == queries) return;
  entries.refuse_shape("[query][count] or [query][KV head][count], for ", queries, " queries");
}

}  // namespace

Requests::Requests(nb::handle batch, Index default_queries) {
  parse(batch);
  size_all(default_queries);
}

Requests::Requests(nb::handle batch, const Tensor& rows, std::optional<Index> packed_keys) {
  parse(batch, packed_keys);
  size_all(rows.is_batch() ? rows.length(2) : share_of(rows));
  check_items(rows);
  check_selections();
}

Requests Requests::for_ids(nb::handle batch, const Tensor& ids) {
  Requests made;
  made.parse(batch);
  if (ids.axes() == 1) {
    made.size_all(made.share_of(ids));
  } else if (ids.axes() == 2 && ids.length(0) == std::ssize(made.requests_)) {
    made.size_all(ids.length(1));
    const auto differs = [&](const Request& request) { return request.queries != ids.length(1); };
    if (std::ranges::any_of(made.requests_, differs)) {
      ids.refuse_shape("a flat list, for requests of other sizes");
    }
  } else {
    ids.refuse_shape("a list, or [batch][token] with an item for each of the ",
                     made.requests_.size(), " sequences in batch");
  }
  made.check_selections();
  return made;
}

Requests Requests::borrowed_for(const Tensor& rows) const {
  check_items(rows);
  Requests made;
  made.requests_ = requests_;
  for (const auto& [i, tensor] : given_biases_) {
    made.requests_[i].bias = made.read_bias(tensor).starting_at(requests_[i].bias.first_key);
  }
  for (const auto& [i, wanted] : given_weights_) {
    made.requests_[i].weights = made.read_weights(wanted);
  }
  return made;
}

/// Gives so many `queries` to each request that does not say how many it has.
void Requests::size_all(Index queries) {
  for (const std::size_t i : unsized_) requests_[i].queries = queries;
}

void Requests::check_selections() const {
  for (const auto& [i, entries] : selections_) check_queries(entries, requests_[i].queries);
}

void Requests::check_items(const Tensor& rows) const {
  if (!rows.is_batch()) return;
  if (rows.length(0) != std::ssize(requests_)) {
    rows.refuse_shape("[batch][head][token][dim] with an item for each of the ", requests_.size(),
                      " sequences in batch");
  }
  for (const Request& request : requests_) {
    if (request.queries == rows.length(2)) continue;
    refuse("a request has ", request.queries, " queries, but each item of ", rows.name(), " has ",
           rows.length(2), " tokens; pass [token][head][dim] for requests of different sizes");
  }
}

/// The rows for each request that gives no `queries`: an equal share of what the others leave.
Index Requests::share_of(const Tensor& rows) const {
  if (unsized_.empty()) return 0;
  Index left = rows.length(0);
  for (const Request& request : requests_) left -= std::clamp<Index>(request.queries, 0, left);
  if (left % std::ssize(unsized_) != 0) {
    refuse(left, " rows of ", rows.name(), " do not divide among ", unsized_.size(),
           " sequences; give each a Request with its number of queries");
  }
  return left / std::ssize(unsized_);
}

void Requests::parse(nb::handle batch, std::optional<Index> packed_keys) {
  if (nb::isinstance(batch, classes().batch)) return add_all(batch, packed_keys);
  const bool is_many = nb::isinstance<nb::list>(batch) ||
                       (!nb::isinstance<nb::int_>(batch) && nb::hasattr(batch, "__iter__") &&
                        !nb::getattr(batch, "ndim", nb::none()).equal(nb::int_(0)));
  if (!is_many) return add(batch);
  for (const nb::handle entry : batch) add(entry);
}

void Requests::add_all(nb::handle batch, std::optional<Index> packed_keys) {
  const std::vector<Index> rows = starts_field(batch, "query_starts");
  for (std::size_t i = 1; i < rows.size(); ++i) {
    requests_.push_back({std::ssize(requests_), rows[i] - rows[i - 1]});
  }
  if (batch.attr("key_starts").is_none()) return;
  if (!packed_keys) {
    refuse("key_starts are only for attend, over a View of [token][head][dim] without lengths");
  }
  const std::vector<Index> keys = starts_field(batch, "key_starts");
  if (keys.size() != rows.size() || keys.back() > *packed_keys) {
    refuse("key_starts has ", keys.size(), " numbers, up to ", keys.back(), "; it must have ",
           rows.size(), ", as query_starts has, up to the view's ", *packed_keys,
           " tokens at most");
  }
  for (std::size_t i = 0; Request & request : requests_) {
    request.sequence = 0;
    request.first_key = keys[i++];
    request.end_key = keys[i];
    request.position = keys[i] - request.queries;
  }
}

void Requests::add(nb::handle entry) {
  if (!nb::isinstance(entry, classes().request)) {
    unsized_.push_back(requests_.size());
    requests_.push_back({to_index("a sequence in batch", entry), 0});
    return;
  }
  const std::optional<Index> queries = optional_field(entry, "queries");
  if (!queries) unsized_.push_back(requests_.size());
  Request& request = requests_.emplace_back();
  request.sequence = index_field(entry, "sequence");
  request.queries = queries.value_or(0);
  request.position = optional_field(entry, "position");
  request.first_key = index_field(entry, "first_key");
  request.end_key = optional_field(entry, "end_key");
  const auto if_given = [&](const char* name, const auto& use) {
    if (const nb::object value = entry.attr(name); !value.is_none()) use(value);
  };
  if_given("causal", [&](nb::handle flag) { request.causal = to_flag("causal", flag); });
  if_given("bias", [&](nb::handle tensor) {
    request.bias = read_bias(tensor);
    given_biases_.emplace_back(requests_.size() - 1, nb::borrow(tensor));
  });
  request.bias.first_key = index_field(entry, "bias_first_key");
  if_given("weights", [&](nb::handle wanted) {
    request.weights = read_weights(wanted);
    given_weights_.emplace_back(requests_.size() - 1, nb::borrow(wanted));
  });
  if_given("selection", [&](nb::handle keys) {
    const Tensor& entries = selections_.emplace_back(requests_.size() - 1, entries_of(keys)).second;
    request.selection = read_selection(keys, entries);
  });
  if_given("parents", [&](nb::handle list) {
    request.parents = indices_.emplace_back(copy_option<Index>("parents", list));
  });
}

Bias Requests::read_bias(nb::handle object) {
  const Tensor& tensor = biases_.emplace_back("a request's bias", object);
  if (tensor.axes() != 3) tensor.refuse_shape("[query][head][key]");
  return view_bias(tensor, 0, tensor.length(0), 0);
}

Weights Requests::read_weights(nb::handle object) {
  if (!nb::isinstance(object, classes().weights)) {
    refuse("weights is a ", type_text(object), "; it must be a kvattn.Weights");
  }
  const Tensor& out = weights_.emplace_back("weights.out", object.attr("out"), Access::write);
  const auto& heads =
      indices_.emplace_back(copy_list<Index>("weights.heads", object.attr("heads")));
  if (out.axes() != 3 || out.length(1) != std::ssize(heads)) {
    out.refuse_shape("[query][head][key], with the ", heads.size(), " heads of weights.heads");
  }
  return {out.floats(), heads, out.length(2), index_field(object, "first_key")};
}

Selection Requests::read_selection(nb::handle object, const Tensor& entries) {
  const Index axes = entries.axes();
  if ((axes != 2 && axes != 3) || entries.length(axes - 1) == 0) {
    entries.refuse_shape("[query][count] or [query][KV head][count], with a count of 1 or more");
  }
  return {entries_.emplace_back(entries.copy<std::int32_t>()), entries.length(axes - 1),
          index_field(object, "block"), axes == 3};
}

void Requests::share_bias(const Tensor& bias, const Tensor& queries) {
  if (!biases_.empty()) refuse("both the call and a request have a bias; give only one");
  const bool is_batch = queries.is_batch();
  if (bias.axes() != queries.axes() ||
      (bias.length(0) != 1 && bias.length(0) != queries.length(0))) {
    bias.refuse_shape(is_batch ? "[batch]" : "[query]", is_batch ? "[head][query]" : "[head]",
                      "[key], with 1 or ", queries.length(0), " in the first axis");
  }
  const Index step = bias.length(0) == 1 ? 0 : bias.stride(0);
  Index first = 0;  // item, or row
  for (Request& request : requests_) {
    // The clamps keep offsets within the bias. `attend` refuses wrong counts of queries later.
    const Index taken = is_batch ? 1 : std::clamp<Index>(request.queries, 0, queries.length(0));
    const Index rows = is_batch ? bias.length(2) : std::min(taken, bias.length(0));
    request.bias =
        view_bias(bias, first * step, rows, is_batch ? 2 : 0).starting_at(request.bias.first_key);
    first = std::min(first + taken, queries.length(0));
  }
}

void Requests::share_selection(nb::handle object, const Tensor& queries) {
  const auto has_one = [](const Request& request) { return request.selection.count > 0; };
  if (std::ranges::any_of(requests_, has_one)) {
    refuse("both the call and a request have a selection; give only one");
  }
  const Tensor entries = entries_of(object);
  const Selection all = read_selection(object, entries);
  check_queries(entries, queries.tokens());
  assign_selection(requests_, all);
}

void Requests::check_apart(const Tensor& output, std::span<const Tensor* const> inputs) const {
  for (const Tensor& bias : biases_) output.check_apart(bias);
  for (const Tensor& weights : weights_) {
    weights.check_apart(output);
    for (const Tensor& bias : biases_) weights.check_apart(bias);
    for (const Tensor* const input : inputs) weights.check_apart(*input);
  }
}

}  // namespace kvattn::python
