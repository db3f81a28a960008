#include "indexer_node.hpp"

#include <kvattn/view/shared_with_keys.hpp>

#include <utility>

#include "tensors.hpp"

namespace kvattn::ggml {
namespace {

bool has_known_shapes(const IndexerNode& node) {
  const auto is = [](const ggml_tensor* tensor, std::array<std::int64_t, GGML_MAX_DIMS> lengths) {
    return !is_empty(*tensor) && std::ranges::equal(tensor->ne, lengths);
  };
  const auto [dim, heads, queries, sequences] = node.queries->ne;
  const std::int64_t keys = node.keys->ne[2];
  return is(node.keys, {dim, 1, keys, sequences}) &&
         is(node.weights, {heads, queries, 1, sequences}) &&
         is(node.mask, {keys, queries, 1, node.mask->ne[3]}) &&
         is(node.output, {keys, queries, 1, sequences});
}

bool has_known_rows(const IndexerNode& node) {
  return has_rows_of(*node.queries, GGML_TYPE_F32, sizeof(float)) &&
         std::cmp_equal(node.keys->nb[0], node.key_type->bytes) &&
         has_rows_of(*node.weights, GGML_TYPE_F32, sizeof(float)) &&
         (node.weights->ne[1] == 1 || is_packed(*node.weights, 1)) &&
         has_rows_of(*node.mask, GGML_TYPE_F16, sizeof(Half)) && has_packed_floats(*node.output);
}

}  // namespace

IndexerNode::IndexerNode(const Host& host, ggml_tensor& node)
    : output(&node),
      queries(node.src[0]),
      keys(node.src[1]),
      weights(node.src[2]),
      mask(node.src[3]),
      key_type(CacheType::of(host, *keys)) {}

const char* IndexerNode::obstacle(const Host& host) const {
  if (key_type == nullptr) {
    return "kvattn cannot read this type of cache; pass -ctk with another, such as q8_0";
  }
  if (mask == nullptr || has_more_than(*output, 4, 0)) return "it has other inputs or parameters";
  if (!has_known_shapes(*this) || !has_known_rows(*this)) {
    return "its inputs have an unknown type or shape";
  }
  for (const ggml_tensor* const tensor : {queries, keys, weights, mask, &std::as_const(*output)}) {
    if (!host.is_readable(*tensor)) return "it is not in the host's memory";
  }
  return nullptr;
}

CacheView IndexerNode::view() const {
  ggml_tensor by_head = *keys;
  std::swap(by_head.ne[1], by_head.ne[2]);
  std::swap(by_head.nb[1], by_head.nb[2]);
  const detail::StoreView store = key_type->view(by_head, *key_type);
  return {store, no_values(store)};
}

}  // namespace kvattn::ggml
