// The attention weights that a request asks for. The caller's array holds a row's scores until the
// row is finished.
#pragma once

#include <kvattn/attention/split.hpp>
#include <kvattn/attention/tile_keys.hpp>

#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// One row's part of that array. Its calls do nothing if the request wants no weights of that row.
class RowWeights {
 public:
  KVATTN_NOINLINE RowWeights(const Weights& weights, const SplitRow& row)
      : keys_{weights.first_key, weights.first_key + weights.keys} {
    const Index chosen = std::ssize(weights.heads);
    for (Index i = 0; i < chosen; ++i) {
      if (weights.heads[to_size(i)] != row.head) continue;
      data_ = weights.data.data() + (row.query * chosen + i) * weights.keys;
    }
  }

  void record(const TileKeys& tile, const float* scores) const {
    if (data_ == nullptr) return;
    tile.for_ranges([&](Index t, Range keys) {
      std::memcpy(at(keys), scores + t, to_size(keys.size()) * sizeof(float));
    });
  }

  /// In place of `record`, for a tile that is not scored.
  void hide(const TileKeys& tile) const {
    if (data_ != nullptr) tile.for_ranges([&](Index, Range keys) { fill(keys, hidden_score); });
  }

  /// Turns the scores into factor * 2^(score - maximum). Keys that the job did not read get zero.
  void finish(const Job& job, const std::int32_t* sorted, float maximum, float factor) const {
    if (data_ == nullptr) return;
    Index done = keys_.first;
    const auto finish_range = [&](Range keys) {
      if (keys.empty()) return;
      fill({std::exchange(done, keys.end), keys.first}, 0);
      kernels().exponentiate(at(keys), keys.size(), maximum, factor);
    };
    if (job.request->has_selection()) {
      SelectedKeys selected = job.selected_keys(sorted, job.visible.recent);
      for (Range keys; !(keys = selected.front()).empty(); selected.pop(keys.size())) {
        finish_range(keys);
      }
    } else {
      for (const Range keys : {job.visible.kept, job.visible.recent}) finish_range(keys);
    }
    fill({done, keys_.end}, 0);
  }

 private:
  float* at(Range keys) const {
    KVATTN_ASSERT(keys.first >= keys_.first && keys.end <= keys_.end);
    return data_ + (keys.first - keys_.first);
  }

  void fill(Range keys, float value) const {
    for (Index i = 0; i < keys.size(); ++i) at(keys)[i] = value;
  }

  Range keys_;
  float* data_ = nullptr;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
