// What erasing tokens and growing a cache cost, beside moving and appending the same bytes.
#include <fmt/format.h>

#include <cstring>

#include "common/machine.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

/// Erases `count` tokens near the start, in each round.
template <class Cache>
void erase_against_memmove(benchmark::State& state, const Setup& setup, Cache cache, Index count) {
  constexpr Index first = 64;
  const Inputs inputs(setup.workload);
  const Index token_bytes = setup.choice().bytes_per_token(setup.workload.shape);
  std::vector<std::byte> plain(detail::to_size(setup.workload.tokens * token_bytes), std::byte{1});
  Samples ours;
  Samples moving;
  for ([[maybe_unused]] auto round : state) {
    fill_sequence(cache, inputs, setup.workload.tokens);
    ours.take(/*cold=*/true, [&] { cache.erase(0, first, first + count); });
    moving.take(/*cold=*/true, [&] {
      std::memmove(plain.data(), plain.data() + count * token_bytes,
                   detail::to_size((cache.length(0) - first) * token_bytes));
      benchmark::ClobberMemory();
    });
    state.SetIterationTime(ours.last());
  }
  state.counters["over_memmove"] = ours.over(moving);
}

void erase(benchmark::State& state, const Setup& setup, Index count) {
  const CacheChoice choice = setup.choice();
  const CacheConfig config = to_config(choice.keys, choice.values);
  const Workload& workload = setup.workload;
  if (setup.page_size == 0) {
    return erase_against_memmove(
        state, setup, make_dense_cache(config, workload.shape, {1, workload.tokens}), count);
  }
  AnyPagedCache cache = make_paged_cache(config, workload.shape,
                                         {workload.tokens / setup.page_size, setup.page_size});
  shuffle_free_pages(cache);
  cache.create(0);
  erase_against_memmove(state, setup, std::move(cache), count);
}

/// Appends a token at a time, to a cache that starts with 64 and doubles, and to a large one.
template <class Make>
void grow_against_full_room(benchmark::State& state, const Setup& setup, Make make, int threads) {
  const Inputs inputs(setup.workload);
  const Index tokens = setup.workload.tokens;
  const Index unit = std::max<Index>(1, setup.page_size);  // of room
  const auto decode = [&](Index room, Samples& samples) {
    auto cache = make(room / unit);
    samples.take(/*cold=*/true, [&] {
      for (Index t = 0; t < tokens; ++t) {
        if (!cache.can_append(0, 1)) cache.grow((room *= 2) / unit);
        cache.append(0, inputs.keys(0, t, 1), inputs.values(0, t, 1), OpenMP{threads});
      }
    });
    const Index full = resident_memory();
    cache.truncate(0, 0);
    cache.shrink();
    state.counters["resident_after_shrink"] =
        1 - static_cast<double>(full - resident_memory()) / static_cast<double>(cache.bytes());
  };
  Samples growing;
  Samples in_place;
  for ([[maybe_unused]] auto round : state) {
    decode(tokens, in_place);
    decode(64, growing);
    state.SetIterationTime(growing.last());
  }
  state.counters["over_full_room"] = growing.over(in_place);
}

void grow(benchmark::State& state, const Setup& setup, int threads) {
  const CacheChoice choice = setup.choice();
  const CacheConfig config = to_config(choice.keys, choice.values);
  const Shape& shape = setup.workload.shape;
  const auto dense = [&](Index capacity) { return make_dense_cache(config, shape, {1, capacity}); };
  const auto paged = [&](Index pages) {
    AnyPagedCache cache = make_paged_cache(config, shape, {pages, setup.page_size});
    cache.create(0);
    return cache;
  };
  if (setup.page_size == 0) return grow_against_full_room(state, setup, dense, threads);
  grow_against_full_room(state, setup, paged, threads);
}

}  // namespace

void register_editing_benchmarks(int threads) {
  for (const Precision precision : {Precision::f16, Precision::u8}) {
    for (const Index page_size : {0, 64}) {
      const char* const kind = page_size == 0 ? "dense" : "paged";
      Setup setup{find_workload("llama3-8b"), precision, Tiled::layout, page_size};
      setup.workload.tokens = 8192;
      for (const Layout& layout : {Tiled::layout, Order<0, 2, 1, 3>::layout}) {
        for (const Index count : {1, 100, 512}) {
          const Setup laid{setup.workload, precision, layout, page_size};
          add_benchmark(fmt::format("erase/{}/{}/{}", kind, detail::to_text(layout), count), laid,
                        [=](benchmark::State& state) { erase(state, laid, count); });
        }
      }
      setup.workload.tokens = 131072;
      add_benchmark(
          fmt::format("grow/{}", kind), setup,
          [=](benchmark::State& state) { grow(state, setup, threads); }, /*rounds=*/5);
    }
  }
}

}  // namespace kvattn::bench
