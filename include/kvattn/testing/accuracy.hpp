// Measures outputs against the reference, and says how much error the library allows itself.
#pragma once

#include <kvattn/testing/reference.hpp>
#include <kvattn/testing/stated.hpp>
#include <kvattn/view/kernels.hpp>

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>

namespace kvattn::detail::inline KVATTN_ABI {

/// Relative L2 error, pooled over any number of outputs.
class RelativeError {
 public:
  template <class Numbers>
  void add(const Numbers& got, std::span<const double> expected) {
    if (std::size(got) < expected.size()) squared_error_ = 1e300;
    for (std::size_t i = 0; i < std::min(std::size(got), expected.size()); ++i) {
      const double difference = static_cast<double>(got[i]) - expected[i];
      squared_error_ += difference * difference;
      squared_norm_ += expected[i] * expected[i];
    }
  }

  /// 1e300 if any output was not finite.
  double value() const {
    // By the bits, because -ffast-math takes every number to be finite.
    const auto exponent = bits_as<std::uint64_t>(squared_error_) >> 52 & 0x7ff;
    if (exponent == 0x7ff) return 1e300;
    return squared_error_ == 0 ? 0 : std::sqrt(squared_error_ / std::max(squared_norm_, 1e-300));
  }

 private:
  double squared_error_ = 0;
  double squared_norm_ = 0;
};

inline bool has_matrix_unit() {
  const std::string_view name = isa();
  return name == "amx" || name == "neon_mmla";
}
inline bool has_bf16_products() {
  return std::string_view(isa()).ends_with("bf16") || has_matrix_unit();
}

/// Splits the error of attention into what storing causes and what the arithmetic adds.
struct Accuracy {
  RelativeError storage;     // the reference over what is stored, against that over the originals
  RelativeError arithmetic;  // the outputs, against the reference over what is stored
  RelativeError total;       // the outputs, against the reference over the originals

  void add(const Tensor& outputs, const Tensor& queries, const Tokens& original,
           const Tokens& stored, const Options& options = {}) {
    add(outputs.data, reference_attention(queries, original, options),
        reference_attention(queries, stored, options));
  }

  void add(std::span<const float> outputs, std::span<const double> ideal,
           std::span<const double> of_stored) {
    storage.add(of_stored, ideal);
    arithmetic.add(outputs, of_stored);
    total.add(outputs, ideal);
  }

  /// The most that `arithmetic` may be.
  double allowed(Precision keys, Precision values, Arithmetic mode = Arithmetic::fast,
                 bool harsh = false) const {
    double most = harsh ? 1e-3 : 1e-5;
    if (mode == Arithmetic::exact) return most;
    if (stated(keys).scaled() || stated(values).scaled()) {
      most = std::max(storage.value() / 2, 1e-3);
    }
    // Rounding the queries to bf16 costs about what rounding the keys did, and a weight is off by
    // one rounding at most.
    if (keys == Precision::bf16 && has_bf16_products()) most += 2 * storage.value();
    if (values == Precision::bf16 && has_bf16_products()) most += 0x1p-8;
    return mode == Arithmetic::relaxed ? std::max(most, 0.02) : most;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
