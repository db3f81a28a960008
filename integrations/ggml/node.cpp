#include "node.hpp"

#include <kvattn/view/shared_with_keys.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace kvattn::ggml {
namespace {

/// The precisions in which a node may ask to accumulate: any, f32, bf16 or f16. kvattn's float32
/// satisfies them all.
constexpr std::int32_t known_precisions[] = {0, 10, 15, 20};

bool has_known_settings(const Node& node, const Host& host) {
  // The bound on a query's keys can be ignored, as the mask hides the other keys anyway.
  const Param unknown = host.knows_key_bound() ? first_unknown_param : key_bound_param;
  return !has_more_than(*node.output, rows_source + 1, unknown) &&
         (node.sinks == nullptr || host.knows_sinks()) &&
         (node.rows == nullptr || host.knows_rows()) && std::abs(node.scale) < 1e30F &&
         (node.softcap == 0 || (node.softcap > 1e-30F && node.softcap < 1e30F)) &&
         std::ranges::count(known_precisions, node.operation.params[precision_param]) > 0;
}

bool has_known_shapes(const Node& node) {
  const ggml_tensor& q = *node.queries;
  const ggml_tensor& k = *node.keys;
  const ggml_tensor& v = *node.values;
  return has_rows_of(q, GGML_TYPE_F32, sizeof(float)) && !is_empty(k) && !is_empty(v) &&
         std::cmp_equal(k.nb[0], node.key_type->bytes) &&
         std::cmp_equal(v.nb[0], node.value_type->bytes) && has_packed_floats(*node.output) &&
         q.ne[0] == k.ne[0] && k.ne[1] <= INT32_MAX && std::equal(k.ne + 1, k.ne + 4, v.ne + 1) &&
         q.ne[2] % k.ne[2] == 0 && k.ne[3] == (node.rows == nullptr ? q.ne[3] : 1);
}

bool has_known_mask(const Node& node) {
  const ggml_tensor* const mask = node.mask;
  if (mask == nullptr) return node.rows == nullptr;
  return has_rows_of(*mask, GGML_TYPE_F16, sizeof(Half)) && mask->ne[0] >= node.columns() &&
         mask->ne[1] >= node.queries->ne[1];
}

bool has_head_masks(const Node& node) { return node.mask != nullptr && node.mask->ne[2] > 1; }

}  // namespace

Node::Node(const Host& host, ggml_tensor& node)
    : output(&node),
      queries(node.src[queries_source]),
      keys(node.src[keys_source]),
      values(node.src[values_source]),
      mask(node.src[mask_source]),
      sinks(node.src[sinks_source]),
      rows(node.src[rows_source]),
      key_type(CacheType::of(host, *keys)),
      value_type(CacheType::of(host, *values)),
      operation(Operation::of(node)),
      scale(std::bit_cast<float>(operation.params[scale_param])),
      softcap(std::bit_cast<float>(operation.params[softcap_param])) {}

const char* Node::obstacle(const Host& host) const {
  if (key_type == nullptr || value_type == nullptr) {
    return "kvattn cannot read this type of cache; pass -ctk and -ctv with another, such as q8_0";
  }
  if (std::bit_cast<float>(operation.params[max_bias_param]) != 0) return "the model uses ALiBi";
  if (!has_known_settings(*this, host)) return "it has an input or a parameter that is unknown";
  if (!has_known_shapes(*this)) return "its queries, keys or values have an unknown shape";
  if (!has_known_mask(*this)) return "its mask has an unknown type or shape";
  if (sinks != nullptr &&
      (!has_rows_of(*sinks, GGML_TYPE_F32, sizeof(float)) || sinks->ne[0] != queries->ne[2])) {
    return "its sinks have an unknown type or shape";
  }
  if (rows != nullptr &&
      (!has_rows_of(*rows, GGML_TYPE_I32, sizeof(std::int32_t)) || rows->ne[1] != sequences())) {
    return "its row lists have an unknown type or shape";
  }
  for (const ggml_tensor* const tensor :
       {queries, keys, values, mask, sinks, rows, &std::as_const(*output)}) {
    if (tensor != nullptr && !host.is_readable(*tensor)) return "it is not in the host's memory";
  }
  return nullptr;
}

bool Node::shares_keys() const {
  return values->data == keys->data && values->type == keys->type && values->ne[0] <= keys->ne[0] &&
         std::ranges::equal(values->nb, keys->nb);
}

CacheView Node::view() const {
  CacheView view{key_type->view(*keys, *key_type), value_type->view(*values, *value_type)};
  if (shares_keys()) view.values = shared_with_keys(view.keys, values->ne[0]);
  return view;
}

Index Node::pieces() const {
  if (has_head_masks(*this)) return sequences() * queries->ne[2];
  const bool is_even =
      queries->ne[1] == 1 || queries->nb[3] == detail::to_size(queries->ne[1]) * queries->nb[1];
  return is_even ? 1 : sequences();
}

Piece::Piece(const Node& whole, Index number) : output_(*whole.output), node_(whole) {
  const Index heads = has_head_masks(whole) ? whole.queries->ne[2] : 1;
  const Index sequence = number / heads;
  const Index head = number % heads;
  const auto cut = [&](Source source, const ggml_tensor*& tensor, int axis, Index i) {
    if (tensor == nullptr) return;
    sources_[source] = narrowed(*tensor, axis, i);
    tensor = &sources_[source];
  };
  node_.output = &output_;
  output_ = narrowed(output_, 3, sequence);
  cut(queries_source, node_.queries, 3, sequence);
  cut(keys_source, node_.keys, 3, sequence);
  cut(values_source, node_.values, 3, sequence);
  cut(mask_source, node_.mask, 3, sequence);
  cut(rows_source, node_.rows, 1, sequence);
  if (!has_head_masks(whole)) return;
  output_ = narrowed(output_, 1, head);
  cut(queries_source, node_.queries, 2, head);
  cut(keys_source, node_.keys, 2, head / whole.gqa_ratio());
  cut(values_source, node_.values, 2, head / whole.gqa_ratio());
  cut(mask_source, node_.mask, 2, head);
  cut(sinks_source, node_.sinks, 0, head);
}

}  // namespace kvattn::ggml
