#include "tune/sparse_code.hpp"

#include <fmt/format.h>

namespace kvattn::bench {
namespace {

/// A field of an initializer, unless it has its usual value.
template <class Value>
std::string field_code(const char* name, Value value, Value usual) {
  return value == usual ? "" : fmt::format(", .{} = {}", name, value);
}

std::string indexer_constants(const Attention& indexer) {
  const Sparsity& own = indexer.sparsity;
  const std::string options = field_code<Index>("pool", own.pool, 1) +
                              field_code<Index>("lists", own.lists, 1) +
                              field_code("relu", own.relu, true);
  std::string text = fmt::format(
      "// For select_keys, with {} and {}. Give top_keys its entries.\n"
      "constexpr kvattn::IndexerOptions indexer_options{{{}}};\n"
      "constexpr kvattn::TopKeys top_keys{{.count = {}{}{}{}{}}};\n",
      plural(indexer.query_heads, "query head"), own.weighted ? "their weights" : "no weights",
      options.empty() ? "" : options.substr(2), own.count(),
      field_code<Index>("block", own.block, 1), field_code<Index>("keep_first", own.keep_first, 0),
      field_code<Index>("keep_last", own.keep_last, 0),
      field_code("unfinished", own.unfinished, false));
  if (own.pool > 1) {
    text += fmt::format(
        "// Append a key for each {} tokens. Outside a ModelCache, give each Request its "
        "position.\n",
        own.pool);
  }
  if (own.offered > 0) {
    text +=
        "// With a bias, hide the keys that the earlier indexer left out, but for the kept ones.\n";
  }
  return text;
}

}  // namespace

std::string sparse_constants(const Attention& attention) {
  const Sparsity& own = attention.sparsity;
  if (own.is_indexer) return indexer_constants(attention);
  if (own.pool == 1) {
    return own.top > 0 ? "// Give each Request its part of the indexer's Selection.\n" : "";
  }
  return fmt::format(
      "// Append a key for each {0} tokens. A query at p sees the keys below (p + 1) / {0}: {1}\n"
      "// Ask for the lse here and over the window, and merge the two.\n",
      own.pool,
      own.top > 0
          ? "attend with\n// causal = false over the indexer's Selection, and set its block to 1."
          : "attend with\n// causal = false, in a Request for each query, with that as its "
            "end_key.");
}

}  // namespace kvattn::bench
