#include "common/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace kvattn::bench {
namespace {

/// The chance of at least `heads` in `tosses` of a fair coin.
double chance_of(int heads, int tosses) {
  double chance = 0;
  double term = std::pow(0.5, tosses);
  for (int tails = 0; tails <= tosses - heads; ++tails) {
    chance += term;
    term *= static_cast<double>(tosses - tails) / (tails + 1);
  }
  return chance;
}

}  // namespace

double seconds_for(int calls, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Samples::take(bool cold, const std::function<void()>& work) {
  constexpr double long_enough = 1e-3;
  const double first = seconds_for(1, work);
  if (cold || first > 50 * long_enough) return add(first);
  const int calls = 1 + static_cast<int>(long_enough / std::max(seconds_for(1, work), 1e-7));
  add(seconds_for(calls, work) / calls);
}

double Samples::median() const {
  std::vector<double> sorted = seconds_;
  std::sort(sorted.begin(), sorted.end());
  return (sorted.at((sorted.size() - 1) / 2) + sorted.at(sorted.size() / 2)) / 2;
}

double Samples::least() const { return *std::min_element(seconds_.begin(), seconds_.end()); }

double Samples::over(const Samples& other) const {
  Samples ratios;
  for (std::size_t i = 0; i < std::min(size(), other.size()); ++i) {
    ratios.add(seconds_[i] / other.seconds_[i]);
  }
  return ratios.median();
}

bool Samples::slower_than(const Samples& other) const {
  const std::size_t rounds = std::min(size(), other.size());
  int lost = 0;
  for (std::size_t i = 0; i < rounds; ++i) lost += seconds_[i] > other.seconds_[i] ? 1 : 0;
  return median() > 1.03 * other.median() && chance_of(lost, static_cast<int>(rounds)) < 0.05;
}

}  // namespace kvattn::bench
