// Seeded inputs: normal ones, and the harsh ones that break careless low-precision arithmetic.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/testing/tensor.hpp>

#include <cmath>
#include <random>

namespace kvattn::detail::inline KVATTN_ABI {

/// Random numbers that are the same with every standard library, unlike the std distributions.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// From `least` to `most`, both included.
  Index between(Index least, Index most) {
    return least + static_cast<Index>(engine_() % static_cast<std::uint64_t>(most - least + 1));
  }

  /// N(0, 1), by the method of Box and Muller.
  float normal() {
    const std::uint64_t bits = engine_();
    const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
    const float angle = static_cast<float>(bits & 0xffffff) * (6.2831853F * 0x1p-24F);
    return std::sqrt(-2 * std::log(radius)) * std::cos(angle);
  }

  Tensor tensor(Index tokens, Index heads, Index dim) {
    Tensor result(tokens, heads, dim);
    for (float& x : result.data) x = normal();
    return result;
  }

  Tokens tokens(Index count, const Shape& shape) {
    return {tensor(count, shape.heads, shape.key_dim),
            tensor(count, shape.heads, resolved(shape).value_dim)};
  }

 private:
  std::mt19937_64 engine_;
};

/// Calls `change(x, d)` for every element.
template <class Change>
void change_each(Tensor& tensor, Change change) {
  for (std::size_t i = 0; i < tensor.data.size(); ++i) {
    change(tensor.data[i], static_cast<Index>(i) % tensor.dim);
  }
}

constexpr bool is_outlier_channel(Index d) { return d % 41 == 1; }

inline void enlarge_outlier_channels(Tensor& tensor) {
  change_each(tensor, [](float& x, Index d) { x *= is_outlier_channel(d) ? 30.0F : 1.0F; });
}

/// The first token takes about nine tenths of the weight, and its value is tiny.
inline void add_sink_token(Tensor& queries, Tokens& tokens) {
  const auto direction = [](Index d) { return d % 3 == 0 ? -1.0F : 1.0F; };
  change_each(queries, [&](float& x, Index d) { x += direction(d); });
  const float score = std::log(static_cast<float>(tokens.size())) + 3.2F;
  const float length = score / std::sqrt(static_cast<float>(queries.dim));
  for (Index head = 0; head < tokens.keys.heads; ++head) {
    for (Index d = 0; d < queries.dim; ++d) {
      float& key = tokens.keys.at(0, head, d);
      key = length * direction(d) + key / 4;
    }
    for (float& x : tokens.values.row(0, head)) x /= 1000;
  }
}

/// Gives the values an N(0, 1) mean in each dim, as real ones have. A weight that is lost then
/// shifts the output, and the shift does not average out over the tokens.
inline void add_value_means(Tokens& tokens) {
  const Tensor means = Random(7).tensor(1, 1, tokens.values.dim);
  change_each(tokens.values, [&](float& x, Index d) { x += means.data[to_size(d)]; });
}

/// One key in 64 scores `lead` more than the others, whose scores are all but equal.
inline void put_few_keys_ahead(Tensor& queries, Tokens& tokens, float lead) {
  const float root = std::sqrt(static_cast<float>(queries.dim));
  change_each(queries, [&](float& x, Index d) { x = d == 0 ? root : x / 8; });
  for (Index t = 0; t < tokens.size(); ++t) {
    for (Index head = 0; head < tokens.keys.heads; ++head) {
      tokens.keys.at(t, head, 0) = t % 64 == 5 ? lead : 0;
    }
  }
}

/// Turns normal inputs into harsh ones.
struct Harshness {
  const char* name;
  void (*apply)(Tensor& queries, Tokens& tokens);
  Index tokens = 300;
};

inline constexpr Harshness harsh_inputs[] = {
    {"scores of deviation 3",
     [](Tensor& q, Tokens&) { change_each(q, [](float& x, Index) { x *= 3; }); }},
    {"scores of deviation 10",
     [](Tensor& q, Tokens&) { change_each(q, [](float& x, Index) { x *= 10; }); }},
    {"large query channels", [](Tensor& q, Tokens&) { enlarge_outlier_channels(q); }},
    {"large key channels", [](Tensor&, Tokens& t) { enlarge_outlier_channels(t.keys); }},
    {"a key bias of 60 in all channels",
     [](Tensor&, Tokens& t) { change_each(t.keys, [](float& x, Index) { x += 60; }); }},
    {"a key bias of 60 in a few channels",
     [](Tensor&, Tokens& t) {
       change_each(t.keys, [](float& x, Index d) { x += is_outlier_channel(d) ? 60.0F : 0.0F; });
     }},
    {"a heavy token with a tiny value", add_sink_token},
    // The error of storing shrinks as the context grows, and so uncovers a bias.
    {"values with a mean, and scores of deviation 2",
     [](Tensor& q, Tokens& t) {
       add_value_means(t);
       change_each(q, [](float& x, Index) { x *= 2; });
     },
     1500},
    {"values with a mean, and one key in 64 ahead by 6", [](Tensor& q, Tokens& t) {
       add_value_means(t);
       put_few_keys_ahead(q, t, 6);
     }}};

}  // namespace kvattn::detail::inline KVATTN_ABI
