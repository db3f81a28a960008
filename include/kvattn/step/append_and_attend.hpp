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
/// queries. Each query sees the keys that `attend` would show it after the append, so positions and
/// key ranges count the step's own tokens. Values that are shared with the keys are passed as `{}`.
/// It needs the room of one `append` of all the tokens. Throws as `append` and `attend` do, and the
/// cache is then as it was.
///
/// In a format with an f16 tail, each query reads the tokens just before it in f16, as in decoding.
/// For that the step goes in rounds, each of which stores up to 128 tokens and answers their
/// queries. But a round reaches as far as its queries see, so tokens that see each other, such as
/// an image's, stay together, and those that lie before the tail are read as codes.
///
/// The bias and the selection count in how far a query sees. A bias masks a key there if it is
/// minus infinity, or 9,000 below that of the query's own key. A query whose own key is masked too,
/// as padding's is, sees only what its round has stored.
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
