// Tells the ways apart in which models choose or compress their keys. Each has its own fields.
#pragma once

#include "tune/config/fields.hpp"

namespace kvattn::bench {

enum class SparseStyle {
  none,
  top_keys,    // DeepSeek V3.2, GLM-5 and others: the top keys, or pools of them
  top_pools,   // Qwen4: the top pools, by heads without weights
  top_blocks,  // MiniMax-M3: the top blocks of keys, for each KV head
  two_stages,  // Kolibri 1.1: the top pools, and the top keys among them
  compressed   // DeepSeek V4: a window, and compressed keys or the top ones of those
};

SparseStyle sparse_style(const Fields& fields);

/// The names of the fields that are read for this config's style and family.
std::vector<std::string> sparse_field_names(const Fields& fields);

/// The field, if it is one of those.
Field sparse_field(const Fields& fields, const char* name);

}  // namespace kvattn::bench
