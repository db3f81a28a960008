// The ggml that the program has loaded: its functions, and whether this library understands it.
//
// The library links no ggml. It is built with one release's headers and meets any other, so it
// looks each function up by name, and checks what it assumes on tensors that ggml itself makes.
#pragma once

#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace kvattn::ggml {

class Library;

/// Throws if something that this library assumes of ggml does not hold.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

/// The indices of a flash attention node's inputs, in `src`.
enum Source { queries_source, keys_source, values_source, mask_source, sinks_source, rows_source };

/// The indices of its parameters, in `op_params`.
enum Param {
  scale_param,
  max_bias_param,
  softcap_param,
  precision_param,
  key_bound_param,  // ggml's n_kv_max: no query sees more keys
  first_unknown_param
};

/// A node's op and its parameters. Replacing these turns the node into another operation.
struct Operation {
  std::int32_t op = 0;  // a number, as each ggml has its own
  std::array<std::int32_t, GGML_MAX_OP_PARAMS / sizeof(std::int32_t)> params = {};

  static Operation of(const ggml_tensor& node);
  void apply_to(ggml_tensor& node) const;
};

/// The byte offset at which we keep a pointer in a custom op's parameters. ggml uses only their
/// first few bytes.
inline constexpr std::size_t spare_params = GGML_MAX_OP_PARAMS - sizeof(void*);

class Host {
 public:
  /// `cpu` is the library of ggml's CPU backend, and `custom` the function for `custom_op`. Throws
  /// a runtime_error that says how this ggml differs from what is assumed, if it does.
  Host(const Library& cpu, ggml_custom_op_t custom);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  /// The host of the graph that this thread works on.
  static inline thread_local const Host* current = nullptr;

  bool is_flash_attention(const ggml_tensor& node) const;
  /// Forks have made this op in several forms, and may abort on tensors for another. So no trial
  /// node is made, and `IndexerNode` checks all of each real one. If true, the first three inputs
  /// exist.
  bool is_indexer(const ggml_tensor& node) const;
  /// Whether it is the softmax of attention that runs as separate matrix products.
  bool is_plain_attention(const ggml_tensor& node) const;
  bool has_op(const ggml_tensor& node, std::string_view name) const;
  bool is_readable(const ggml_tensor& tensor) const;
  bool knows_sinks() const { return add_sinks_ != nullptr; }
  bool knows_rows() const { return knows_rows_; }
  bool knows_key_bound() const { return knows_key_bound_; }

  /// A custom op that runs on all threads.
  const Operation& custom_op() const { return custom_op_; }

  decltype(&ggml_graph_n_nodes) graph_n_nodes;
  decltype(&ggml_graph_node) graph_node;
  decltype(&ggml_type_name) type_name;
  decltype(&ggml_row_size) row_size;
  decltype(&ggml_get_type_traits_cpu) cpu_traits;
  decltype(&ggml_backend_buffer_is_host) buffer_is_host;
  decltype(&ggml_backend_buffer_name) buffer_name;

 private:
  void check_types() const;
  void check_nodes(const Library& cpu, ggml_context* context, ggml_custom_op_t custom);
  /// Whether ggml has flash attention with row lists, and its node is like `plain` apart from them.
  bool check_rows(const Library& cpu, ggml_context* context, const ggml_tensor& plain) const;
  /// Whether ggml can bound the keys of a node of flash attention, and notes that in one parameter.
  static bool check_key_bound(const Library& cpu, ggml_tensor node);

  const char* (*op_name_)(std::int32_t);
  void (*add_sinks_)(ggml_tensor* node, ggml_tensor* sinks);
  bool knows_rows_ = false;
  bool knows_key_bound_ = false;
  std::int32_t flash_attention_op_ = 0;
  Operation custom_op_;
};

}  // namespace kvattn::ggml
