// A `ModelCache` under a server's load: what it reuses, what it keeps resident, and what its
// bookkeeping costs. The model has 30 layers, of which 25 have a window of 512.
#include <kvattn/model/model_cache.hpp>
#include <kvattn/step/append_and_attend.hpp>
#include <kvattn/testing/inputs.hpp>

#include <fmt/format.h>

#include "common/machine.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

using Ids = std::vector<std::int32_t>;

constexpr Index model_layers = 30;
constexpr Index model_chunk = 512;
constexpr Shape small_heads{1, 64};

constexpr Index window_of(Index layer) { return layer % 6 == 5 ? 0 : 512; }

/// It only stores its tokens, unless it is asked to attend.
class Server {
 public:
  Server(const CacheConfig& config, const Shape& shape, Index bytes)
      : rows(detail::Random(1).tensor(model_chunk, shape.heads, shape.key_dim)),
        cache(specs(config, shape), {bytes}) {}

  static std::vector<LayerSpec> specs(const CacheConfig& config, const Shape& shape) {
    std::vector<LayerSpec> all;
    for (Index layer = 0; layer < model_layers; ++layer) {
      all.push_back(layer_spec(config, shape, {window_of(layer)}));
    }
    return all;
  }

  /// Some ids, and then so many new ones.
  Ids text(Ids ids, Index count) {
    while (count-- > 0) ids.push_back(static_cast<std::int32_t>(between(0, 49151)));
    return ids;
  }

  Index between(Index least, Index most) { return random_.between(least, most); }

  ConstRows tokens(Index count) const {
    return kvattn::rows(rows.data.data(), count, rows.heads, rows.dim);
  }

  /// Gives a sequence those of the ids that it lacks.
  void feed(Index id, std::span<const std::int32_t> ids) {
    while (cache.length(id) < std::ssize(ids)) {
      const auto rest = ids.subspan(detail::to_size(cache.length(id)));
      const Index count = std::min(model_chunk, std::ssize(rest));
      Step step = cache.begin(id, rest.first(detail::to_size(count)));
      for (Index layer = 0; layer < model_layers; ++layer) {
        step.append(layer, tokens(count), tokens(count));
      }
      step.commit();
    }
  }

  /// Adds an answer to the prompt, and returns how much of that was reused.
  Index serve(Ids& prompt, Index answer) {
    const Index reused = cache.create(-1, prompt);
    feed(-1, prompt);
    prompt = text(prompt, answer);
    feed(-1, prompt);
    cache.release(-1);
    return reused;
  }

  const Tensor rows;
  ModelCache cache;

 private:
  detail::Random random_{2};
};

/// The budget holds only a tenth of the requests.
void reuse(benchmark::State& state, const CacheConfig& config) {
  Server server(config, small_heads, Index{96} << 20);
  const Ids system = server.text({}, 4000);
  Index least = 4000;
  for (int request = 0; request < 100; ++request) {
    Ids prompt = server.text(system, server.between(10, 800));
    const Index reused = server.serve(prompt, server.between(10, 800));
    if (request >= 2) least = std::min(least, reused);
  }
  state.counters["of_system_prompt"] = static_cast<double>(least) / 4000;

  // Every other turn drops the last answer, and the end of its prompt, as chat templates may.
  Index again[2] = {};
  Ids chat = system;
  for (int turn = 0; turn < 40; ++turn) {
    const Index old = std::ssize(chat);
    chat = server.text(chat, server.between(10, 800));
    const std::size_t prompt = chat.size();
    Index& most = again[turn % 2];
    most = std::max(most, old - server.serve(chat, server.between(10, 800)));
    if (turn % 2 == 0) chat.resize(prompt - 5);
  }
  state.counters["again_in_turn"] = static_cast<double>(again[0]);
  state.counters["again_in_edited_turn"] = static_cast<double>(again[1]);
}

/// Eight requests are live at a time. Short and long ones come in waves, which moves the budget
/// between the kinds of layer and their tails.
void resident(benchmark::State& state, const CacheConfig& config) {
  constexpr Index budget = Index{128} << 20;
  Server server(config, small_heads, budget);
  const Ids systems[] = {{}, server.text({}, 300), server.text({}, 1500), server.text({}, 4000)};
  const Index before = resident_memory();
  Index most = 0;
  for (Index request = 0; request < 10'000; ++request) {
    if (request >= 8) server.cache.release(request - 8);
    const Index longest = request % 1000 < 50 ? 3000 : 100;
    const Ids prompt = server.text(systems[server.between(0, 3)], server.between(1, longest));
    server.cache.create(request, prompt);
    server.feed(request, prompt);
    server.feed(request, server.text(prompt, server.between(1, 40)));
    most = std::max(most, resident_memory() - before);
  }
  state.counters["over_budget"] = static_cast<double>(most) / budget;
}

/// The other prefixes part from the long one all along it.
void create_and_fork(benchmark::State& state, const CacheConfig& config) {
  Server server(config, small_heads, Index{8} << 30);
  ModelCache& cache = server.cache;
  const Ids document = server.text({}, 100'000);
  cache.create(0, document);
  for (Index end = 200; end <= std::ssize(document); end += 200) {
    Ids start(document.begin(), document.begin() + end);
    server.feed(0, start);
    if (end == std::ssize(document)) break;
    for (int i = 0; i < 2; ++i) {
      cache.fork(0, 1);
      server.feed(1, server.text(start, 3));
      cache.release(1);
    }
  }
  cache.release(0);
  state.counters["prefixes"] = static_cast<double>(cache.prefixes());

  Ids prompts[] = {document, document, server.text({}, 100'000)};
  prompts[1][77'777] = -1;
  Samples creating[std::size(prompts)];
  Samples forking;
  for (int round = 0; round < 31; ++round) {
    for (std::size_t i = 0; i < std::size(prompts); ++i) {
      creating[i].take(/*cold=*/true, [&] { cache.create(0, prompts[i]); });
      cache.release(0);
    }
  }
  double slowest = 0;
  for (const Samples& each : creating) slowest = std::max(slowest, each.median());
  state.counters["create_ms"] = slowest * 1e3;

  constexpr Index forks = 1000;
  state.counters["reused"] = static_cast<double>(cache.create(0, document));
  const Index before = resident_memory();
  const Index counted = cache.bytes_used();
  for (Index id = 1; id <= forks; ++id) forking.take(/*cold=*/true, [&] { cache.fork(0, id); });
  const Index bytes = std::max(resident_memory() - before, cache.bytes_used() - counted);
  state.counters["fork_ms"] = forking.median() * 1e3;
  state.counters["fork_KiB"] = static_cast<double>(bytes) / forks / 1024;
}

struct StepTimes {
  double bookkeeping = 0;
  double attention = 0;
  double paged = 0;
};

/// One sequence decodes from 1,536 to 2,560 tokens, by turns with one in a `PagedCache` for each
/// layer. The times are sums, so they have the steps that take pages or a checkpoint. A full cache
/// must evict for those, and a new one gets fresh memory from the system.
StepTimes time_steps(const CacheConfig& config, Shape shape, bool is_full, int threads) {
  Server server(config, shape, 3 * ModelCache::bytes_for(Server::specs(config, shape), 2560));
  for (int request = 0; is_full && request < 6; ++request) {
    Ids prompt = server.text({}, 2000);
    server.serve(prompt, 560);
  }
  std::vector<AnyPagedCache> layers;
  for (Index layer = 0; layer < model_layers; ++layer) {
    layers.push_back(make_paged_cache(config, shape, {.pages = 64, .window = window_of(layer)}));
    layers.back().create(0);
    for (int i = 0; i < 3; ++i) layers.back().append(0, server.rows, server.rows);
  }
  server.cache.create(0);
  server.feed(0, server.text({}, 3 * model_chunk));
  const Tensor queries = detail::Random(3).tensor(1, 4 * shape.heads, shape.key_dim);
  Tensor outputs = queries;
  const ConstRows token = server.tokens(1);
  StepTimes times;
  for (std::int32_t id = 0; id < 1024; ++id) {
    std::optional<Step> step;
    times.bookkeeping += seconds_for(1, [&] { step = server.cache.begin(0, {id}); });
    times.attention += seconds_for(1, [&] {
      for (Index layer = 0; layer < model_layers; ++layer) {
        step->attend(layer, token, token, queries, outputs, OpenMP{threads});
      }
    });
    times.bookkeeping += seconds_for(1, [&] { step->commit(); });
    times.paged += seconds_for(1, [&] {
      for (AnyPagedCache& layer : layers) {
        append_and_attend(layer, 0, token, token, queries, outputs, OpenMP{threads});
      }
    });
  }
  return times;
}

void decode_steps(benchmark::State& state, const CacheConfig& config, Shape shape, bool is_full,
                  int threads) {
  Samples bookkeeping;
  Samples attention;
  Samples whole;
  Samples paged;
  for ([[maybe_unused]] auto round : state) {
    const StepTimes times = time_steps(config, shape, is_full, threads);
    bookkeeping.add(times.bookkeeping);
    attention.add(times.attention);
    whole.add(times.bookkeeping + times.attention);
    paged.add(times.paged);
    state.SetIterationTime(whole.last());
  }
  state.counters["of_attention"] = bookkeeping.over(attention);
  state.counters["over_paged_caches"] = whole.over(paged);
}

}  // namespace

void register_model_benchmarks(int threads) {
  for (const Precision precision : {Precision::u8, Precision::compact4}) {
    const Setup setup{find_workload("llama3-8b"), precision};
    const CacheConfig config = to_config(setup.choice().keys, setup.choice().values);
    const auto add = [&](const std::string& name, auto run) {
      const auto once = [=](benchmark::State& state) {
        for ([[maybe_unused]] auto round : state) {
          state.SetIterationTime(seconds_for(1, [&] { run(state, config); }));
        }
      };
      add_benchmark("model/" + name, setup, once, /*rounds=*/1);
    };
    add("reuse", reuse);
    add("resident", resident);
    add("create", create_and_fork);
    for (const Shape& shape : {small_heads, Shape{8, 128}}) {
      for (const bool is_full : {true, false}) {
        add_benchmark(
            fmt::format("model/step/{}/{}x{}", is_full ? "full" : "new", shape.heads,
                        shape.key_dim),
            setup,
            [=](benchmark::State& state) { decode_steps(state, config, shape, is_full, threads); },
            /*rounds=*/5);
      }
    }
  }
}

}  // namespace kvattn::bench
