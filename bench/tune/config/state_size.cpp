#include "tune/config/state_size.hpp"

#include <cmath>
#include <limits>

namespace kvattn::bench {
namespace {

/// NaN unless the field is a positive number, and so is then all that is computed from it.
double number(const Field& field) {
  const bool is_known = field && field.value().is_number() && field.value() > 0;
  return is_known ? field.value().get<double>() : std::numeric_limits<double>::quiet_NaN();
}

double number(const Fields& fields, Names names) { return number(fields.find(names)); }

double gated_delta_net(const Fields& fields) {
  const double key_dim = number(fields, {"linear_key_head_dim"});
  const double keys = number(fields, {"linear_num_key_heads"}) * key_dim;
  const double values =
      number(fields, {"linear_num_value_heads"}) * number(fields, {"linear_value_head_dim"});
  return key_dim * values + (number(fields, {"linear_conv_kernel_dim"}) - 1) * (2 * keys + values);
}

double kimi_delta_attention(const Fields& fields) {
  const Field older = fields.find({"linear_attn_config"});
  const auto setting = [&](const char* old_name, const char* name) {
    return number(older.member(old_name) ? older.member(old_name) : fields.find({name}));
  };
  const double dim = setting("head_dim", "linear_head_dim");
  const double kernel = setting("short_conv_kernel_size", "linear_conv_kernel_dim");
  return setting("num_heads", "linear_num_heads") * dim * (dim + 3 * (kernel - 1));
}

double mamba(const Fields& fields) {
  double inner = std::floor(number(fields, {"mamba_expand"}) * number(fields, {"hidden_size"}));
  if (const Field given = fields.find({"mamba_d_ssm"})) inner = number(given);
  if (fields.is_type({"nemotron_h"})) {
    inner = number(fields, {"mamba_num_heads"}) * number(fields, {"mamba_head_dim"});
  }
  const double state = number(fields, {"mamba_d_state", "ssm_state_size"});
  // Mamba-2 also convolves each group's B and C.
  const double groups = fields.is_type({"jamba", "zamba"})
                            ? 0
                            : number(fields, {"mamba_n_groups", "mamba_ngroups", "n_groups"});
  const double kernel = number(fields, {"mamba_d_conv", "conv_kernel"});
  return inner * state + (kernel - 1) * (inner + 2 * groups * state);
}

double state_values(const Fields& fields) {
  if (fields.is_type({"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "qwen4_text",
                      "qwen4_moe_text", "qwen4_exp_text"})) {
    return gated_delta_net(fields);
  }
  if (fields.is_type({"kimi_linear", "glm5_next_text"})) return kimi_delta_attention(fields);
  if (fields.is_type(
          {"bamba", "falcon_h1", "granitemoehybrid", "jamba", "nemotron_h", "zamba", "zamba2"})) {
    return mamba(fields);
  }
  if (fields.is_type({"lfm2", "lfm2_moe"})) {
    return (number(fields, {"conv_L_cache"}) - 1) * number(fields, {"hidden_size"});
  }
  return 0;
}

}  // namespace

Index recurrent_state_values(const Fields& fields) {
  const double values = state_values(fields);
  return values >= 1 && values < 1e12 ? static_cast<Index>(values) : 0;
}

}  // namespace kvattn::bench
