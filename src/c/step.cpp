// A `Step`, for C.
#include "arguments.hpp"
#include "cache.hpp"
#include "status.hpp"
#include "threads.hpp"

struct kvattn_step {
  std::shared_ptr<kvattn::ModelCache> model;  // first, as it must outlive the step
  kvattn::Step open;
};

namespace c = kvattn::c;

kvattn_status* kvattn_step_begin(kvattn_cache* cache, const kvattn_request* requests,
                                 int64_t request_count, const int32_t* ids, int64_t id_count,
                                 kvattn_step** step) {
  return c::guarded([&] {
    kvattn_step*& result = c::cleared("step", step);
    const auto& model = c::needed("cache", cache).model;
    const auto batch = c::to_batch(requests, request_count);
    result = new kvattn_step{model, model->begin(batch, c::array_of("ids", ids, id_count))};
  });
}

kvattn_status* kvattn_step_attend(kvattn_step* step, int64_t layer, const kvattn_tensor* keys,
                                  const kvattn_tensor* values, const kvattn_tensor* queries,
                                  const kvattn_tensor* outputs, const kvattn_options* options,
                                  kvattn_threads* threads) {
  return c::guarded([&] {
    kvattn::Step& open = c::needed("step", step).open;
    const kvattn::Rows k = c::to_optional_rows("keys", keys);
    const kvattn::Rows v = c::to_optional_rows("values", values);
    const kvattn::Rows q = c::to_rows("queries", queries);
    const kvattn::Rows out = c::to_rows("outputs", outputs);
    c::check_apart(out, k);
    c::check_apart(out, v);
    c::check_apart(out, q);
    open.attend(layer, k, v, q, out, c::to_options(options, q), c::Threads(threads));
  });
}

kvattn_status* kvattn_step_state(kvattn_step* step, int64_t layer, int64_t sequence, void** state) {
  return c::guarded([&] {
    void*& result = c::cleared("state", state);
    result = c::needed("step", step).open.state(layer, sequence).data();
  });
}

kvattn_status* kvattn_step_keep(kvattn_step* step, int64_t sequence, int64_t first,
                                const int64_t* positions, int64_t position_count) {
  return c::guarded([&] {
    c::needed("step", step)
        .open.keep(sequence, first, c::array_of("positions", positions, position_count));
  });
}

kvattn_status* kvattn_step_commit(kvattn_step* step) {
  return c::guarded([&] { c::needed("step", step).open.commit(); });
}

void kvattn_step_free(kvattn_step* step) { delete step; }
