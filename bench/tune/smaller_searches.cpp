#include "tune/smaller_searches.hpp"

#include <kvattn/model/layer_spec.hpp>

#include <algorithm>
#include <utility>

namespace kvattn::bench {

Workload shrink(Workload workload) {
  constexpr Index most_values = Index{1} << 24;
  const Shape& shape = workload.shape;
  const Index per_token = shape.heads * (shape.key_dim + shape.value_dim);
  workload.batch =
      std::min(workload.batch, std::max<Index>(2, most_values / (per_token * workload.room())));
  const Index room = std::max<Index>(1024, most_values / (per_token * workload.batch));
  workload.capacity = std::min(workload.room(), room);
  workload.tokens = std::min(workload.tokens, room);
  workload.queries = std::min<Index>(workload.queries, 8);
  return workload;
}

Settings prefill_settings(Settings settings, const CacheChoice& choice) {
  Workload& workload = settings.workload;
  workload = shrink(workload);
  workload.batch = std::min<Index>(workload.batch, 2);
  workload.tokens = std::min<Index>(workload.tokens, 1024);
  workload.queries = std::min<Index>(workload.tokens, 128 / workload.batch);
  workload.cold = false;
  settings.formats = {formats_of(choice)};
  return settings;
}

Settings paged_settings(Settings settings, const CacheChoice& choice) {
  Workload& workload = settings.workload;
  const Index queries = workload.queries;
  workload = shrink(workload);  // a page's strides are the same at any length
  workload.queries = std::min<Index>({queries, workload.tokens, 128});
  settings.formats = {formats_of(choice)};
  settings.page_size = detail::model_page_size;
  for (Layout layout : std::exchange(settings.layouts, {})) {
    const auto is_slot = [](auto axis) { return axis == 0; };
    if (!layout.tiled) std::stable_partition(layout.order.begin(), layout.order.end(), is_slot);
    if (std::ranges::count(settings.layouts, layout) == 0) settings.layouts.push_back(layout);
  }
  return settings;
}

}  // namespace kvattn::bench
