// The read limit: the time that the same threads take just to read as many bytes as a kernel does.
#pragma once

#include <kvattn/core/memory.hpp>

#include <array>
#include <map>

#include "common/timing.hpp"

namespace kvattn::bench {

class ReadLimit {
 public:
  /// For reads of up to `most_bytes`.
  ReadLimit(Index most_bytes, bool cold, int threads);

  static Index memory_for(Index most_bytes, bool cold);

  /// Times one read of each pattern. Call it in every round, between the kernels' own runs.
  void sample(Index bytes);

  /// The median time of the fastest pattern.
  double seconds(Index bytes) const;

  /// Ends a round that read `bytes`: reads what more it takes for the next to start cold.
  void finish_round(Index bytes);

 private:
  /// CPUs differ in how many far-apart streams they read best, and in what prefetching helps.
  struct Pattern {
    Index streams;
    int prefetch_level;  // of the caches; 0 for none
  };
  static constexpr std::array<Pattern, 5> patterns = {{{2, 2}, {2, 1}, {4, 2}, {4, 0}, {8, 0}}};

  void read(Index bytes, Pattern pattern);

  detail::Memory memory_;
  Index position_ = 0;  // cold reads go round the memory
  bool cold_;
  int threads_;
  std::map<Index, std::array<Samples, patterns.size()>> samples_;
};

}  // namespace kvattn::bench
