#include "host.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "entry/loader.hpp"

namespace kvattn::ggml {
namespace {

std::int32_t op_of(const ggml_tensor& node) { return std::bit_cast<std::int32_t>(node.op); }

}  // namespace

Operation Operation::of(const ggml_tensor& node) {
  return {op_of(node), std::to_array(node.op_params)};
}

void Operation::apply_to(ggml_tensor& node) const {
  std::memcpy(&node.op, &op, sizeof op);
  std::ranges::copy(params, node.op_params);
}

Host::Host(const Library& cpu, ggml_custom_op_t custom)
    : graph_n_nodes(GGML_FUNCTION(cpu, ggml_graph_n_nodes)),
      graph_node(GGML_FUNCTION(cpu, ggml_graph_node)),
      type_name(GGML_FUNCTION(cpu, ggml_type_name)),
      row_size(GGML_FUNCTION(cpu, ggml_row_size)),
      cpu_traits(GGML_FUNCTION(cpu, ggml_get_type_traits_cpu)),
      buffer_is_host(GGML_FUNCTION(cpu, ggml_backend_buffer_is_host)),
      buffer_name(GGML_FUNCTION(cpu, ggml_backend_buffer_name)),
      op_name_(cpu.need<decltype(op_name_)>("ggml_op_name")),
      add_sinks_(cpu.find<decltype(add_sinks_)>("ggml_flash_attn_ext_add_sinks")) {
  check_types();
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> context(
      GGML_FUNCTION(cpu,
                    ggml_init)({.mem_size = 1 << 16, .mem_buffer = nullptr, .no_alloc = false}),
      GGML_FUNCTION(cpu, ggml_free));
  require(context != nullptr, "it makes no context");
  check_nodes(cpu, context.get(), custom);
}

// The types that this library names by their numbers. `CacheType::of` checks the types of caches.
void Host::check_types() const {
  for (const auto& [number, expected] : {std::pair(GGML_TYPE_F32, "f32"),
                                         {GGML_TYPE_F16, "f16"},
                                         {GGML_TYPE_BF16, "bf16"},
                                         {GGML_TYPE_Q8_0, "q8_0"},
                                         {GGML_TYPE_Q4_0, "q4_0"},
                                         {GGML_TYPE_I32, "i32"},
                                         {GGML_TYPE_I64, "i64"}}) {
    const char* const name = type_name(number);
    require(name != nullptr && name == std::string_view(expected), "its types have other numbers");
  }
}

void Host::check_nodes(const Library& cpu, ggml_context* context, ggml_custom_op_t custom) {
  const auto tensor = [&](ggml_type type, std::int64_t a, std::int64_t b, std::int64_t c) {
    return GGML_FUNCTION(cpu, ggml_new_tensor_4d)(context, type, a, b, c, 1);
  };
  // No pointer is followed until the layout is known.
  ggml_tensor* const q = tensor(GGML_TYPE_F32, 32, 3, 2);
  require(q->type == GGML_TYPE_F32 && std::ranges::equal(q->ne, std::array{32, 3, 2, 1}) &&
              std::ranges::equal(q->nb, std::array{4U, 128U, 384U, 768U}) && q->buffer == nullptr &&
              q->data == GGML_FUNCTION(cpu, ggml_get_data)(q) &&
              q->name == GGML_FUNCTION(cpu, ggml_get_name)(q),
          "its tensors have another layout");

  ggml_tensor* const k = tensor(GGML_TYPE_F16, 32, 64, 1);
  ggml_tensor* const v = tensor(GGML_TYPE_F16, 16, 64, 1);
  ggml_tensor* const mask = tensor(GGML_TYPE_F16, 64, 64, 1);  // older ones demand spare rows
  ggml_tensor* const sinks = knows_sinks() ? tensor(GGML_TYPE_F32, 2, 1, 1) : nullptr;
  ggml_tensor* const node =
      GGML_FUNCTION(cpu, ggml_flash_attn_ext)(context, q, k, v, mask, 2, 3, 4);
  if (knows_sinks()) add_sinks_(node, sinks);
  const Operation expected{.params = {std::bit_cast<std::int32_t>(2.0F),
                                      std::bit_cast<std::int32_t>(3.0F),
                                      std::bit_cast<std::int32_t>(4.0F)}};
  require(
      std::ranges::equal(node->src, std::array<ggml_tensor*, GGML_MAX_SRC>{q, k, v, mask, sinks}) &&
          std::ranges::equal(node->ne, std::array{16, 2, 3, 1}) &&
          Operation::of(*node).params == expected.params && has_op(*node, "FLASH_ATTN_EXT"),
      "its flash attention has other inputs or parameters");
  flash_attention_op_ = op_of(*node);
  knows_rows_ = check_rows(cpu, context, *node);
  knows_key_bound_ = check_key_bound(cpu, *node);

  const ggml_tensor* const other = GGML_FUNCTION(cpu, ggml_custom_4d)(
      context, GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, custom, GGML_N_TASKS_MAX, this);
  custom_op_ = Operation::of(*other);
  const auto spare = std::span(custom_op_.params).subspan(spare_params / sizeof(std::int32_t));
  require(has_op(*other, "CUSTOM") && std::ranges::count(spare, 0) == std::ssize(spare),
          "its custom ops have other parameters");
}

bool Host::check_rows(const Library& cpu, ggml_context* context, const ggml_tensor& plain) const {
  using Tensor = ggml_tensor*;
  const auto with_rows = cpu.find<Tensor (*)(ggml_context*, Tensor, Tensor, Tensor, Tensor, Tensor,
                                             float, float, float)>("ggml_flash_attn_ext_rows");
  if (with_rows == nullptr) return false;
  std::array sources = std::to_array(plain.src);
  sources[sinks_source] = nullptr;
  sources[rows_source] = GGML_FUNCTION(cpu, ggml_new_tensor_4d)(
      context, GGML_TYPE_I32, sources[mask_source]->ne[0], 1, 1, 1);
  const ggml_tensor* const node =
      with_rows(context, sources[queries_source], sources[keys_source], sources[values_source],
                sources[mask_source], sources[rows_source], 2, 0, 0);
  return is_flash_attention(*node) && std::ranges::equal(node->src, sources) &&
         std::ranges::equal(node->ne, plain.ne);
}

bool Host::check_key_bound(const Library& cpu, ggml_tensor node) {
  const auto set =
      cpu.find<void (*)(ggml_tensor*, std::int32_t)>("ggml_flash_attn_ext_set_n_kv_max");
  if (set == nullptr) return false;
  Operation expected = Operation::of(node);
  expected.params[key_bound_param] = 5;
  set(&node, 5);
  return Operation::of(node).params == expected.params;
}

bool Host::has_op(const ggml_tensor& node, std::string_view name) const {
  return op_name_(op_of(node)) == name;
}

bool Host::is_flash_attention(const ggml_tensor& node) const {
  return op_of(node) == flash_attention_op_;
}

bool Host::is_indexer(const ggml_tensor& node) const {
  return node.src[2] != nullptr && node.src[1] != nullptr && node.src[0] != nullptr &&
         has_op(node, "LIGHTNING_INDEXER");
}

// A softmax that picks experts has no axis of heads.
bool Host::is_plain_attention(const ggml_tensor& node) const {
  return node.ne[2] > 1 && has_op(node, "SOFT_MAX");
}

bool Host::is_readable(const ggml_tensor& tensor) const {
  return tensor.data != nullptr && (tensor.buffer == nullptr || buffer_is_host(tensor.buffer));
}

}  // namespace kvattn::ggml

// <kvattn/interop/ggml.hpp> calls these three. They are not exported.
const char* ggml_type_name(ggml_type type) { return kvattn::ggml::Host::current->type_name(type); }
bool ggml_backend_buffer_is_host(ggml_backend_buffer_t buffer) {
  return kvattn::ggml::Host::current->buffer_is_host(buffer);
}
const char* ggml_backend_buffer_name(ggml_backend_buffer_t buffer) {
  return kvattn::ggml::Host::current->buffer_name(buffer);
}
