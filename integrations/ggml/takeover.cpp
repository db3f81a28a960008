#include "takeover.hpp"

#include <algorithm>
#include <cstring>

#include "report.hpp"
#include "settings.hpp"

namespace kvattn::ggml {
namespace {

using Writes = std::array<ggml_tensor*, 2>;

/// The nodes that write each side of a cache; or none at all, if some side is not written.
Writes find_writes(const Host& host, const CacheSides& sides, std::span<ggml_tensor* const> nodes) {
  Writes writes = {};
  for (ggml_tensor* const node : nodes) {
    for (std::size_t side = 0; side < sides.size(); ++side) {
      if (RowWriter::fits(host, *node, sides[side])) writes[side] = node;
    }
  }
  const bool has_all = writes[0] != nullptr && (writes[1] != nullptr || sides[1].data == nullptr);
  return has_all ? writes : Writes{};
}

}  // namespace

void Takeover::take(const Host& host, ggml_cgraph* graph) {
  Host::current = &host;
  taken_.clear();
  earlier_.clear();
  masks_.start_graph();
  exact_.start_graph();
  bool has_plain_attention = false;
  for (int i = 0, count = host.graph_n_nodes(graph); i < count; ++i) {
    ggml_tensor& node = *host.graph_node(graph, i);
    if (host.is_flash_attention(node)) {
      consider(host, Node(host, node), earlier_);
      earlier_.clear();
    } else if (host.is_indexer(node)) {
      consider(host, IndexerNode(host, node));
    } else {
      has_plain_attention = has_plain_attention || host.is_plain_attention(node);
      earlier_.push_back(&node);
    }
    masks_.note(host, node);
  }
  if (has_plain_attention) report::flash_attention_is_off();
  report::graph_is_read();

  shared_.status = GGML_STATUS_SUCCESS;
  for (Taken& taken : taken_) {
    host.custom_op().apply_to(*taken.tensor);
    const void* const address = &taken;
    std::memcpy(reinterpret_cast<char*>(taken.tensor->op_params) + spare_params, &address,
                sizeof address);
  }
}

ggml_status Takeover::give_back(ggml_status status) noexcept {
  for (const Taken& taken : taken_) taken.operation.apply_to(*taken.tensor);
  return status == GGML_STATUS_SUCCESS ? shared_.status.load() : status;
}

void Takeover::consider(const Host& host, const Node& node,
                        std::span<ggml_tensor* const> earlier) try {
  if (const char* const obstacle = node.obstacle(host)) return report::left(host, node, obstacle);
  const GraphMasks::Mask mask = masks_.find(host, node);
  const std::optional<CacheRows> cache =
      settings().keeps_exact_tokens && node.pieces() == 1 ? CacheRows::of(node) : std::nullopt;
  const Writes writes = cache ? find_writes(host, cache->sides, earlier) : Writes{};
  if (mask.is_too_sparse && writes[0] == nullptr) {
    return report::left(host, node, "its mask is so sparse that ggml is faster");
  }
  detail::check_view(node.view());

  AttentionNode work{node, mask.id};
  if (cache) {
    // A layer may also read the cache of an earlier one, and write nothing.
    work.layer =
        writes[0] == nullptr ? exact_.to_read(cache->sides) : &exact_.to_write(cache->sides);
    work.cache = *cache;
  }
  for (std::size_t side = 0; side < writes.size(); ++side) {
    if (writes[side] == nullptr) continue;
    taken_.push_back(
        {this, writes[side], Operation::of(*writes[side]), WriteNode{work.layer, side}});
  }
  taken_.push_back({this, node.output, node.operation, work});
  report::taken(host, node, settings().sample_below);
} catch (const ArgumentError& error) {
  report::left(host, node, error.what());
}

void Takeover::consider(const Host& host, const IndexerNode& node) try {
  if (const char* const obstacle = node.obstacle(host)) return report::left(host, node, obstacle);
  detail::check_view(node.view());
  taken_.push_back({this, node.output, Operation::of(*node.output), node});
  report::taken(host, node);
} catch (const ArgumentError& error) {
  report::left(host, node, error.what());
}

void Takeover::run_node(ggml_tensor* node, int thread, int threads, void* host) noexcept {
  void* address = nullptr;
  std::memcpy(&address, reinterpret_cast<char*>(node->op_params) + spare_params, sizeof address);
  const Taken& taken = *static_cast<Taken*>(address);
  Takeover& owner = *taken.owner;
  Host::current = static_cast<const Host*>(host);
  const Team team(owner.shared_, thread, threads);
  if (const auto* const write = std::get_if<WriteNode>(&taken.work)) {
    owner.writer_.run(*node, *write->layer, write->side, team);
  } else if (const auto* const attention = std::get_if<AttentionNode>(&taken.work)) {
    owner.attention_.run(*attention, team);
  } else if (const auto* const indexer = std::get_if<IndexerNode>(&taken.work)) {
    owner.indexer_.run(*indexer, team);
  }
}

}  // namespace kvattn::ggml
