// A step of one layer in one call.
#pragma once

#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/cache/paged_cache.hpp>
#include <kvattn/step/rounds.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The class that does the work of a dense or a paged cache.
template <class Cache>
using AnyCacheOf =
    std::conditional_t<std::derived_from<Cache, AnyDenseCache>, AnyDenseCache, AnyPagedCache>;

template <class Cache>
concept OwningCache = !std::is_const_v<Cache> && std::derived_from<Cache, AnyCacheOf<Cache>>;

template <class Cache>
void take_step(Cache& cache, Batch batch, const ConstRows& keys, const ConstRows& values,
               const ConstRows& queries, const Rows& outputs, const Options& options,
               ExecutorRef executor) {
  Appending<Cache> appending(cache, batch, keys, values, executor);
  const CacheView& view = appending.view();
  const Loan<Rounds> rounds;
  rounds->check(view, batch, queries, outputs, options, Stage::before_append);
  for (Index i = 0; const Request& request : batch) {
    if (request.position && request.queries > 0) {
      rounds->check_still_held(view, i, appending.freed_by(request));
    }
    ++i;
  }
  appending.lengthen();
  rounds->run(view, executor, [&](std::span<const Range> parts) { appending.write(parts); });
  appending.finish();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Appends each request's `queries` keys and values to its sequence, and attends for as many
/// queries. Each query sees the keys that `attend` would show it after the append, and its near
/// past as exactly as in decoding. Values that are shared with the keys are passed as `{}`.
/// Throws as `append` and `attend` do, and the cache is then as it was.
template <detail::OwningCache Cache>
void append_and_attend(Cache& cache, detail::Batch batch, const ConstRows& keys,
                       const ConstRows& values, const ConstRows& queries, const Rows& outputs,
                       const Options& options = {}, detail::ExecutorRef executor = {}) {
  detail::take_step<detail::AnyCacheOf<Cache>>(cache, batch, keys, values, queries, outputs,
                                               options, executor);
}

/// The same for one sequence, which has all the tokens.
template <detail::OwningCache Cache>
void append_and_attend(Cache& cache, Index sequence, const ConstRows& keys, const ConstRows& values,
                       const ConstRows& queries, const Rows& outputs, const Options& options = {},
                       detail::ExecutorRef executor = {}) {
  append_and_attend(cache, {{sequence, keys.tokens}}, keys, values, queries, outputs, options,
                    executor);
}

/// Either of those with an executor and no options.
template <detail::OwningCache Cache, Executor E>
void append_and_attend(Cache& cache, detail::Batch batch, const ConstRows& keys,
                       const ConstRows& values, const ConstRows& queries, const Rows& outputs,
                       E&& executor) {
  append_and_attend(cache, batch, keys, values, queries, outputs, {}, executor);
}

template <detail::OwningCache Cache, Executor E>
void append_and_attend(Cache& cache, Index sequence, const ConstRows& keys, const ConstRows& values,
                       const ConstRows& queries, const Rows& outputs, E&& executor) {
  append_and_attend(cache, sequence, keys, values, queries, outputs, {}, executor);
}

}  // namespace kvattn::inline KVATTN_ABI
