// A GoogleTest suite that an engine runs on its own cache type, shapes, executor and flags.
#pragma once

#include <kvattn/core/hide_macros.hpp>

#include <kvattn/kvattn.hpp>
#include <kvattn/testing/attention_checks.hpp>
#include <kvattn/testing/cache_checks.hpp>
#include <kvattn/testing/feature_checks.hpp>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

namespace kvattn::detail::inline KVATTN_ABI {

struct Check {
  const char* name;
  void (*run)(Subject&);
};

inline constexpr Check conformance_checks[] = {
    {"ExecutorRunsEachShareOnce", executor_runs_each_share_once},
    {"ReadsBackWithinHalfAStep", reads_back_within_half_a_step},
    {"BatchAppendEqualsSingleAppends", batch_append_equals_single_appends},
    {"TruncatedTokensLeaveNoTrace", truncated_tokens_leave_no_trace},
    {"TakesStridedAndHalfRows", takes_strided_and_half_rows},
    {"BadInputChangesNothing", bad_input_changes_nothing},
    {"AttendsAtAwkwardLengths", attends_at_awkward_lengths},
    {"AttendsToHarshInputs", attends_to_harsh_inputs},
    {"ExactArithmeticAddsNoError", exact_arithmetic_adds_no_error},
    {"ObeysScaleAndCausality", obeys_scale_and_causality},
    {"ObeysWindows", obeys_windows},
    {"CombinesFeatures", combines_features},
    {"VerifiesDraftTrees", verifies_draft_trees},
    {"AttendsToSelectedKeys", attends_to_selected_keys},
    {"MergesPartialResults", merges_partial_results},
    {"AttendsToARaggedBatch", attends_to_a_ragged_batch},
    {"SameBitsOnAnyThreads", same_bits_on_any_threads},
    {"ABadQueryGivesNoNumber", a_bad_query_gives_no_number}};

template <class Make>
CacheMaker erase_maker(Make make) {
  using Cache = decltype(make(Shape{}, Index{}, Index{}));
  return [make](const Shape& shape, Index sequences, Index capacity) {
    // NOLINTNEXTLINE(modernize-make-shared): that would need a cache that can be moved
    const std::shared_ptr<Cache> cache(new Cache(make(shape, sequences, capacity)));
    return TestedCache{
        [cache](Batch batch, const ConstRows& keys, const ConstRows& values, ExecutorRef executor) {
          const bool shared = CacheView(cache->view()).values.is_shared_with_keys();
          cache->append(std::span<const Request>(batch), keys, shared ? ConstRows{} : values,
                        executor);
        },
        [cache](Index sequence) { return cache->length(sequence); },
        [cache](Index sequence, Index length) { cache->truncate(sequence, length); },
        [cache](auto... arguments) { cache->read(arguments...); },
        [cache] { return cache->view(); }};
  };
}

inline PagedSize pages_for(Index sequences, Index capacity, Index page_size = 64) {
  return {.pages = sequences * ceil_div(capacity, page_size),
          .page_size = page_size,
          .huge_pages = false};
}

/// Creates the sequences that a dense cache would have.
template <class Paged>
Paged with_sequences(Paged cache, Index sequences) {
  for (Index sequence = 0; sequence < sequences; ++sequence) cache.create(sequence);
  return cache;
}

class ConformanceTest : public ::testing::Test {
 public:
  explicit ConformanceTest(std::function<void()> body) : body_(std::move(body)) {}
  void TestBody() override { body_(); }

 private:
  std::function<void()> body_;
};

inline void register_checks(const std::string& suite, const CacheMaker& maker,
                            const std::vector<testing::Layer>& layers,
                            const std::function<ExecutorRef()>& executor) {
  for (const Check& check : conformance_checks) {
    const auto body = [=] {
      EXPECT_FALSE(layers.empty()) << "name at least one layer";
      for (const testing::Layer& layer : layers) {
        Subject subject(maker, layer, executor());
        SCOPED_TRACE(::testing::Message()
                     << subject.query_heads << " query heads, " << subject.shape.heads
                     << " KV heads, key_dim " << subject.shape.key_dim << ", value_dim "
                     << subject.shape.value_dim << ", on " << isa());
        check.run(subject);
      }
    };
    ::testing::RegisterTest(suite.c_str(), check.name, nullptr, nullptr, __FILE__, __LINE__,
                            [body]() -> ::testing::Test* { return new ConformanceTest(body); });
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::testing::inline KVATTN_ABI {

/// Registers the suite under the name `suite`, and returns true, so that it can initialize a
/// variable before `main`. `make(shape, sequences, capacity)` returns an empty cache whose
/// sequences are numbered from 0, with `DenseCache`'s batch append, length, truncate, read and
/// view. An rvalue executor is moved in and kept; an lvalue is borrowed.
template <std::invocable<Shape, Index, Index> Make, Executor E = Serial>
bool register_conformance(const std::string& suite, Make make, const std::vector<Layer>& layers,
                          E&& executor = {}) {
  const auto kept = std::make_shared<std::tuple<E>>(std::forward<E>(executor));
  detail::register_checks(suite, detail::erase_maker(std::move(make)), layers,
                          [kept] { return detail::ExecutorRef(std::get<0>(*kept)); });
  return true;
}

/// The same for a `DenseCache` or `PagedCache` type.
template <class Cache, Executor E = Serial>
bool register_conformance(const std::string& suite, const std::vector<Layer>& layers,
                          E&& executor = {}) {
  const auto make = [](const Shape& shape, Index sequences, Index capacity) {
    if constexpr (std::derived_from<Cache, AnyPagedCache>) {
      return detail::with_sequences(Cache(shape, detail::pages_for(sequences, capacity)),
                                    sequences);
    } else {
      return Cache(shape, DenseSize{.sequences = sequences, .capacity = capacity});
    }
  };
  return register_conformance(suite, make, layers, std::forward<E>(executor));
}

}  // namespace kvattn::testing::inline KVATTN_ABI

#include <kvattn/core/restore_macros.hpp>
