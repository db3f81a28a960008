#include "tune/config/indexers.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "tune/config/sparse_style.hpp"

namespace kvattn::bench {
namespace {

/// A field without which `cause` means nothing.
Field needed(const Fields& fields, const char* name, const Field& cause) {
  if (Field field = fields.find({name})) return field;
  cause.refuse(fmt::format("that needs {}", name));
}

Attention indexer_of(const Field& heads, Index dim, Sparsity sparsity) {
  sparsity.is_indexer = true;
  return {.query_heads = heads.count(), .shape = {1, dim, 0}, .sparsity = sparsity};
}

/// The pools that make up a number of tokens.
Index whole_pools(const Field& tokens, Index pool) {
  if (tokens.count() % pool != 0) {
    tokens.refuse(fmt::format("it must be a multiple of the {} tokens of a pool", pool));
  }
  return tokens.count() / pool;
}

Attention weighted_indexer(const Fields& fields, const Sparsity& sparsity) {
  const Field top = fields.require({"index_topk"});
  const Field heads = needed(fields, "index_n_heads", top);
  return indexer_of(heads, needed(fields, "index_head_dim", top).count(), sparsity);
}

Attention top_keys_indexer(const Fields& fields) {
  const Index pool = sparse_field(fields, "index_kpool").count_or(1);
  if (const Field stored = sparse_field(fields, "index_kpool_compress"); !stored.flag_or(true)) {
    stored.refuse("the tuner knows only pools that have one index key");
  }
  const bool tail = sparse_field(fields, "index_kpool_always_select_tail").flag_or(false);
  return weighted_indexer(fields, {.pool = pool,
                                   .top = whole_pools(fields.require({"index_topk"}), pool),
                                   .unfinished = tail && pool > 1});
}

Attention top_pools_indexer(const Fields& fields) {
  const Field budget = fields.require({"indexer_budget"});
  if (const Field heads = fields.find({"indexer_kv_heads"}); heads.count_or(1) != 1) {
    heads.refuse("index keys have one head");
  }
  const Index pool = needed(fields, "indexer_compress_ratio", budget).count();
  const Field heads = needed(fields, "indexer_n_heads", budget);
  return indexer_of(
      heads, needed(fields, "indexer_head_dim", budget).count(),
      {.pool = pool, .top = whole_pools(budget, pool), .unfinished = pool > 1, .weighted = false});
}

/// Refuses the members of MiniMax-M3's older spelling that differ from what transformers computes.
void check_older_block_fields(const Field& older) {
  const Names read = {"sparse_num_index_heads", "sparse_index_dim",   "sparse_block_size",
                      "sparse_topk_blocks",     "sparse_local_block", "sparse_attention_freq"};
  const Field layers = older.member("sparse_attention_freq");
  nlohmann::json usual = {
      {"use_sparse_attention", true}, {"sparse_score_type", "max"}, {"sparse_init_block", 0}};
  if (layers) usual["sparse_disable_index_value"] = layers.value();
  for (const std::string& key : older.keys()) {
    const Field field = older.member(key);
    if (!field || std::ranges::count(read, key) > 0) continue;
    if (!usual.contains(key) || usual.at(key) != field.value()) {
      field.refuse("the tuner does not know what that does to the cache");
    }
  }
}

Attention top_blocks_indexer(const Fields& fields, const Attention& attention) {
  const Field older = fields.find({"sparse_attention_config"});
  check_older_block_fields(older);
  const auto setting = [&](const char* old_name, const char* name) {
    return older.member(old_name) ? older.member(old_name) : fields.require({name});
  };
  const Field heads = setting("sparse_num_index_heads", "index_n_heads");
  if (heads.count() != attention.shape.heads) {
    heads.refuse(fmt::format("each of the {} KV heads needs one", attention.shape.heads));
  }
  const Index top = setting("sparse_topk_blocks", "index_topk_blocks").count();
  return indexer_of(heads, setting("sparse_index_dim", "index_head_dim").count(),
                    {.top = top,
                     .block = setting("sparse_block_size", "index_block_size").count(),
                     .lists = heads.count(),
                     .keep_last = setting("sparse_local_block", "index_local_blocks").count(0, top),
                     .relu = false,
                     .weighted = false});
}

/// Its keys are those of attention's first KV head.
Attention second_stage(const Fields& fields, const Attention& attention) {
  const Index first = fields.require({"index_num_sink_tokens"}).count(0);
  const Index last = fields.require({"index_num_local_tokens"}).count(0);
  const Index pool = fields.require({"index_compression"}).count();
  return indexer_of(fields.require({"index_num_heads"}), attention.shape.key_dim,
                    {.top = fields.require({"index_topk"}).count() + first + last,
                     .keep_first = first,
                     .keep_last = last,
                     .weighted = false,
                     .offered = whole_pools(fields.require({"index_pool_size"}), pool),
                     .offered_block = pool});
}

}  // namespace

Attention read_indexer(const Fields& fields, const Attention& attention) {
  switch (sparse_style(fields)) {
    case SparseStyle::top_pools: return top_pools_indexer(fields);
    case SparseStyle::top_blocks: return top_blocks_indexer(fields, attention);
    case SparseStyle::two_stages: return second_stage(fields, attention);
    case SparseStyle::compressed:
      return weighted_indexer(fields, {.pool = compression(fields, LayerType::compressed_indexed),
                                       .top = fields.require({"index_topk"}).count()});
    case SparseStyle::top_keys:
    case SparseStyle::none: break;
  }
  return top_keys_indexer(fields);
}

Attention first_stage(const Attention& indexer) {
  Attention first = indexer;
  first.sparsity = {.pool = indexer.sparsity.offered_block,
                    .top = indexer.sparsity.offered,
                    .is_indexer = true,
                    .weighted = false};
  return first;
}

Sparsity chosen_by(const Attention& indexer, Index pool) {
  const Sparsity& own = indexer.sparsity;
  return {.pool = pool,
          .top = own.top,
          .block = own.block * own.pool / pool,
          .lists = own.lists,
          .keep_first = own.keep_first,
          .keep_last = own.keep_last,
          .unfinished = own.unfinished};
}

Index compression(const Fields& fields, LayerType type) {
  const bool indexed = type == LayerType::compressed_indexed;
  if (const Field older = fields.find({indexed ? "compress_rate_csa" : "compress_rate_hca"})) {
    return older.count(2);
  }
  const Field rates = fields.find({"compress_rates"});
  if (!rates) return indexed ? 4 : 128;
  const char* const name = indexed ? "compressed_sparse_attention" : "heavily_compressed_attention";
  if (!rates.member(name)) rates.refuse(fmt::format("it needs {}", name));
  return rates.member(name).count(2);
}

}  // namespace kvattn::bench
