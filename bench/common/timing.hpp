// Timing on a noisy machine: many short samples, taken by turns, and compared by their medians.
#pragma once

#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

namespace kvattn::bench {

/// The time of so many `calls` in all.
double seconds_for(int calls, const std::function<void()>& work);

/// Times in seconds, one from each round.
class Samples {
 public:
  /// Times `work` once if it is `cold`. If not, warms it up and repeats it for a steady mean.
  void take(bool cold, const std::function<void()>& work);
  void add(double seconds) { seconds_.push_back(seconds); }

  std::size_t size() const { return seconds_.size(); }
  double at(std::size_t round) const { return seconds_.at(round); }
  double last() const { return seconds_.back(); }
  double median() const;
  double least() const;
  double total() const { return std::accumulate(seconds_.begin(), seconds_.end(), 0.0); }

  /// The median, over the rounds, of these times over those of `other`. Drift cancels in each
  /// round.
  double over(const Samples& other) const;

  /// Whether these are slower than samples from the same rounds by more than noise explains: by 3%
  /// in the median, and in so many rounds that a fair coin would do it less than one time in 20.
  bool slower_than(const Samples& other) const;

 private:
  std::vector<double> seconds_;
};

}  // namespace kvattn::bench
