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
    void (*read)(const std::byte* first, Index stream_bytes);
  };
  static constexpr std::size_t pattern_count = 5;
  static const std::array<Pattern, pattern_count> patterns;

  void read(Index bytes, Pattern pattern);

  detail::Memory memory_;
  Index position_ = 0;  // cold reads go round the memory
  bool cold_;
  int threads_;
  std::map<Index, std::array<Samples, pattern_count>> samples_;
};

}  // namespace kvattn::bench
