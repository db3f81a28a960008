// Small, hot calls on one thread, against the plain kernel.
#include <kvattn/core/half.hpp>
#include <kvattn/core/memory.hpp>

#include <fmt/format.h>

#include "suite/plain_kernel.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// The plain kernel and its cache, for a workload with one query for each KV head.
template <Index Dim>
class PlainBaseline {
 public:
  /// Throws Error if the kernel disagrees with the reference.
  explicit PlainBaseline(Inputs& inputs)
      : inputs_(&inputs),
        room_(detail::round_up(inputs.workload().tokens, lanes)),
        outputs_(inputs.workload().batch, inputs.workload().query_heads, Dim),
        cache_(2 * outputs_.tokens * outputs_.heads * room_ * Dim * Index{sizeof(Half)},
               detail::Paging::huge),
        scores_(room_ * Index{sizeof(float)}, detail::Paging::small) {
    for (Index sequence = 0; sequence < outputs_.tokens; ++sequence) {
      for (Index t = 0; t < inputs.workload().tokens; ++t) store(sequence, t);
    }
    attend();
    if (!inputs.check({outputs_}, F16::format, F16::format).acceptable()) {
      throw Error("the plain kernel disagrees with the reference");
    }
  }

  void attend() {
    for (Index sequence = 0; sequence < outputs_.tokens; ++sequence) {
      for (Index head = 0; head < outputs_.heads; ++head) {
        plain_attention<Dim>(inputs_->queries().row(sequence, head).data(), keys(sequence, head),
                             values(sequence, head), inputs_->workload().tokens,
                             reinterpret_cast<float*>(scores_.data()),
                             outputs_.row(sequence, head).data());
      }
    }
  }

 private:
  static constexpr Index lanes = detail::simd::lanes;

  Half* keys(Index sequence, Index head) const {
    return reinterpret_cast<Half*>(cache_.data()) +
           2 * (sequence * outputs_.heads + head) * room_ * Dim;
  }
  Half* values(Index sequence, Index head) const { return keys(sequence, head) + room_ * Dim; }

  void store(Index sequence, Index t) {
    const auto* const key = static_cast<const float*>(inputs_->keys(sequence, t, 1).data);
    const auto* const value = static_cast<const float*>(inputs_->values(sequence, t, 1).data);
    for (Index head = 0; head < outputs_.heads; ++head) {
      for (Index d = 0; d < Dim; ++d) {
        keys(sequence, head)[(t / lanes * Dim + d) * lanes + t % lanes] = Half(key[head * Dim + d]);
        values(sequence, head)[t * Dim + d] = Half(value[head * Dim + d]);
      }
    }
  }

  const Inputs* inputs_;
  Index room_;  // in tokens
  Tensor outputs_;
  detail::Memory cache_;
  detail::Memory scores_;
};

template <Index Dim>
void against_plain_kernel(benchmark::State& state, const Setup& setup) {
  Inputs inputs(setup.workload);
  Candidate ours(setup.choice(), inputs, /*threads=*/1);
  PlainBaseline<Dim> baseline(inputs);
  Samples plain;
  run_rounds(state, setup, ours, /*threads=*/1,
             [&] { plain.take(/*cold=*/false, [&] { baseline.attend(); }); });
  state.counters["plain_us"] = plain.median() * 1e6;
  state.counters["over_plain"] = ours.measurement().attention.over(plain);
  state.counters["append_over_plain"] = ours.measurement().append.over(plain);
}

/// The names are "plain/SEQUENCESxHEADSxDIM/TOKENS/FORMAT".
template <Index Dim>
void register_shape(Index sequences, Index heads) {
  for (const Index tokens : {21, 100, 400, 1500}) {
    const Workload workload{.name = fmt::format("{}x{}x{}/{}", sequences, heads, Dim, tokens),
                            .batch = sequences,
                            .query_heads = heads,
                            .shape = {heads, Dim, Dim},
                            .tokens = tokens,
                            .capacity = 128,
                            .cold = false};
    for (const Precision precision : {Precision::f16, Precision::u8}) {
      const Setup setup{workload, precision};
      add_benchmark("plain/" + workload.name, setup,
                    [=](benchmark::State& state) { against_plain_kernel<Dim>(state, setup); });
    }
  }
}

}  // namespace

void register_plain_benchmarks() {
  register_shape<64>(2, 6);  // the Whisper workloads'
  register_shape<64>(1, 20);
  register_shape<32>(1, 8);
  register_shape<96>(3, 5);
  register_shape<128>(1, 4);
}

}  // namespace kvattn::bench
