// Forks and prompt files. Files go to the folder that TMPDIR names, and are read back from the
// system's cache, which makes the plain read as fast as it can be.
#include <kvattn/prompt/load.hpp>
#include <kvattn/prompt/save.hpp>

#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <filesystem>
#include <system_error>

#include "common/machine.hpp"
#include "suite/rounds.hpp"
#include "suite/suite.hpp"

namespace kvattn::bench {
namespace {

void fork_long_sequence(benchmark::State& state) {
  Workload workload = find_workload("llama3-8b");
  workload.tokens = 100000;
  AnyPagedCache cache = make_paged_cache({}, workload.shape, {.pages = 3200});
  cache.create(0);
  fill_sequence(cache, Inputs(workload), workload.tokens);
  const Index free = cache.free_pages();
  for ([[maybe_unused]] auto round : state) {
    cache.fork(0, 1);
    cache.release(1);
  }
  cache.fork(0, 1);
  state.counters["pages_copied"] = static_cast<double>(free - cache.free_pages());
  state.counters["pages_shared"] = static_cast<double>(cache.shared_pages());
}

/// What the prompt's functions are measured against: the same number of bytes, in one piece.
class PlainFile {
 public:
  PlainFile(std::string path, Index bytes)
      : path_(std::move(path)), memory_(bytes, detail::Paging::huge) {
    std::memset(memory_.data(), 1, detail::to_size(bytes));
  }

  void write() const {
    detail::os::File file;
    check(file.open(path_, O_WRONLY | O_CREAT | O_TRUNC, 0600) &&
          ::write(file.number(), memory_.data(), size()) == memory_.bytes() &&
          fsync(file.number()) == 0);
  }

  void read() const {
    detail::os::File file;
    check(file.open(path_, O_RDONLY) &&
          ::read(file.number(), memory_.data(), size()) == memory_.bytes());
  }

 private:
  std::size_t size() const { return detail::to_size(memory_.bytes()); }
  void check(bool succeeded) const {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), path_);
  }

  std::string path_;
  detail::Memory memory_;
};

void save_and_load(benchmark::State& state, const StoreChoice& store) {
  const Workload workload = find_workload("llama3-8b");
  AnyDenseCache cache = make_cache(store, store, workload.shape, {1, workload.tokens});
  fill_sequence(cache, Inputs(workload), workload.tokens);
  const std::string path =
      std::filesystem::temp_directory_path() / fmt::format("kvattn-bench-{}", getpid());
  save_prompt(path, {cache}, 0);
  const PlainFile plain(path + ".plain", static_cast<Index>(std::filesystem::file_size(path)));
  plain.write();

  const Index resident = reset_peak_memory();
  Samples save;
  Samples write;
  Samples load;
  Samples read;
  for ([[maybe_unused]] auto round : state) {
    save.take(true, [&] { save_prompt(path, {cache}, 0); });
    write.take(true, [&] { plain.write(); });
    load.take(true, [&] { load_prompt(path, {cache}, 0); });
    read.take(true, [&] { plain.read(); });
    state.SetIterationTime(load.last());
  }
  state.counters["save_ms"] = save.median() * 1e3;
  state.counters["save_over_write"] = save.over(write);
  state.counters["load_over_read"] = load.over(read);
  state.counters["extra_memory_over_cache"] =
      static_cast<double>(peak_memory() - resident) / static_cast<double>(cache.bytes());
  std::filesystem::remove(path);
  std::filesystem::remove(path + ".plain");
}

}  // namespace

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmarks
void register_prompt_benchmarks() {
  benchmark::RegisterBenchmark("fork/llama3-8b/100000", fork_long_sequence)
      ->Iterations(1000)
      ->Unit(benchmark::kMicrosecond);
  for (const Layout& layout : {Tiled::layout, Order<0, 2, 1, 3>::layout}) {
    for (const Format format : {F16::format, U8<32>::format, U4<32>::format}) {
      const std::string name =
          fmt::format("prompt/llama3-8b/{}/{}", detail::to_text(layout), detail::to_text(format));
      benchmark::RegisterBenchmark(name.c_str(), save_and_load, StoreChoice{format, layout})
          ->Iterations(11)
          ->UseManualTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)

}  // namespace kvattn::bench
