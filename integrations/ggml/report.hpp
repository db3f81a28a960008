// Tells the user, on standard error, what the library does. KVATTN_GGML_LOG says how much.
//
// By default that is one line for the first node that it takes, and one for the first that it then
// leaves; or one that says why it has taken none. Indexers have two such lines of their own.
// Any thread may call these functions, and none throws or allocates.
#pragma once

#include "indexer_node.hpp"
#include "node.hpp"

namespace kvattn::ggml::report {

void taken(const Host& host, const Node& node, float sample_below) noexcept;
void left(const Host& host, const Node& node, const char* reason) noexcept;
void flash_attention_is_off() noexcept;
void taken(const Host& host, const IndexerNode& node) noexcept;
void left(const Host& host, const IndexerNode& node, const char* reason) noexcept;
/// For a node that was taken, and whose inputs or memory then made its graph fail.
void failed(const char* cause) noexcept;

/// After the calls above for one graph.
void graph_is_read() noexcept;

/// For a cause that rules out every graph. The line has the `cause`, and then the `detail`.
void takes_nothing(const char* cause, const char* detail) noexcept;

/// While it lives, what this thread reports is neither said nor counted.
class Muted {
 public:
  Muted() noexcept;
  Muted(const Muted&) = delete;
  Muted& operator=(const Muted&) = delete;
  ~Muted();
};

}  // namespace kvattn::ggml::report
