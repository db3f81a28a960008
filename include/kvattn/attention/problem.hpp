// What a plan has checked and chosen, and all its threads share.
#pragma once

#include <kvattn/attention/prefetch.hpp>
#include <kvattn/attention/schedule.hpp>
#include <kvattn/attention/tile_reader.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The readers for the runs of one side. Only the body's kernels may need prepared queries.
struct SideReaders {
  TileReader body;
  TileReader exact;  // if the side has exact runs
};

struct Problem {
  SideReaders keys;
  SideReaders values;
  ConstRows queries = {};
  Rows outputs = {};
  Options options = {};
  float scale = 0;        // times log2(e)
  bool has_bias = false;  // in some request
  Schedule schedule;
  PrefetchPlan prefetch;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
