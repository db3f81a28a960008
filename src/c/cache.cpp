// A `ModelCache` and its sequences, for C.
#include "cache.hpp"

#include <tuple>

#include "arguments.hpp"
#include "status.hpp"

namespace kvattn::c {
namespace {

LayerSpec to_layer(const kvattn_layer& given) {
  const bool has_key_fields =
      given.format != nullptr || (given.heads | given.key_dim | given.value_dim | given.window |
                                  given.keep_first | given.slack) != 0;
  check_range("a layer's kind", given.kind, KVATTN_LAYER_KEYS, KVATTN_LAYER_STATE);
  if ((has_key_fields && given.kind != KVATTN_LAYER_KEYS) ||
      (given.owner != 0 && given.kind != KVATTN_LAYER_READER) ||
      (given.state_bytes != 0 && given.kind != KVATTN_LAYER_STATE)) {
    fail({"a layer of the kind ", given.kind, " sets a field of another kind; a reader has only ",
          "`owner`, a state only `state_bytes`, and a layer of keys neither"});
  }
  if (given.kind == KVATTN_LAYER_READER) return reader_spec(given.owner);
  if (given.kind == KVATTN_LAYER_STATE) return state_spec(given.state_bytes);
  return layer_spec(to_config(given.format), {given.heads, given.key_dim, given.value_dim},
                    {given.window, given.keep_first, given.slack});
}

ModelSize to_size(const kvattn_budget& given) {
  ModelSize size{.bytes = given.bytes,
                 .huge_pages = !to_flag("budget.no_huge_pages", given.no_huge_pages)};
  if (given.checkpoint_every != 0) size.checkpoint_every = given.checkpoint_every;
  return size;
}

TokenMark to_mark(const kvattn_mark& given) { return {given.first, given.end, given.key}; }

ModelCache& model_of(kvattn_cache* cache) { return *needed("cache", cache).model; }
const ModelCache& model_of(const kvattn_cache* cache) { return *needed("cache", cache).model; }

struct File {
  std::string path;
  std::string_view model;
  std::uint64_t fingerprint;
};

File to_file(const kvattn_file* pointer) {
  const kvattn_file& given = checked("file", pointer);
  return {&needed("file.path", given.path), given.model == nullptr ? "" : given.model,
          given.fingerprint};
}

}  // namespace
}  // namespace kvattn::c

namespace c = kvattn::c;

kvattn_status* kvattn_cache_new(const kvattn_layer* layers, int64_t layer_count,
                                const kvattn_budget* budget, kvattn_cache** cache) {
  return c::guarded([&] {
    kvattn_cache*& result = c::cleared("cache", cache);
    const auto specs = c::convert_all("layers", layers, layer_count, c::to_layer);
    const kvattn::ModelSize size = c::to_size(c::checked("budget", budget));
    result = new kvattn_cache{std::make_shared<kvattn::ModelCache>(specs, size)};
  });
}

void kvattn_cache_free(kvattn_cache* cache) { delete cache; }

kvattn_status* kvattn_cache_bytes_for(const kvattn_layer* layers, int64_t layer_count,
                                      int64_t tokens, int64_t step, int64_t* bytes) {
  return c::guarded([&] {
    const auto specs = c::convert_all("layers", layers, layer_count, c::to_layer);
    c::needed("bytes", bytes) = kvattn::ModelCache::bytes_for(specs, tokens, step);
  });
}

kvattn_status* kvattn_cache_bytes(const kvattn_cache* cache, int64_t* used, int64_t* live) {
  return c::guarded([&] {
    const kvattn::ModelCache& model = c::model_of(cache);
    std::tie(c::needed("used", used), c::needed("live", live)) =
        std::pair(model.bytes_used(), model.bytes_live());
  });
}

kvattn_status* kvattn_cache_drop_prefixes(kvattn_cache* cache) {
  return c::guarded([&] { c::model_of(cache).drop_prefixes(); });
}

kvattn_status* kvattn_sequence_create(kvattn_cache* cache, int64_t sequence,
                                      const kvattn_prompt* prompt, int64_t* reused) {
  return c::guarded([&] {
    int64_t& result = c::needed("reused", reused);
    const kvattn_prompt& given = c::checked("prompt", prompt);
    const auto ids = c::array_of("prompt.ids", given.ids, given.id_count);
    const auto marks = c::convert_all("prompt.marks", given.marks, given.mark_count, c::to_mark);
    result = c::model_of(cache).create(sequence, ids, {.scope = given.scope, .marks = marks});
  });
}

kvattn_status* kvattn_sequence_fork(kvattn_cache* cache, int64_t from, int64_t to) {
  return c::guarded([&] { c::model_of(cache).fork(from, to); });
}

kvattn_status* kvattn_sequence_truncate(kvattn_cache* cache, int64_t sequence, int64_t length) {
  return c::guarded([&] { c::model_of(cache).truncate(sequence, length); });
}

kvattn_status* kvattn_sequence_release(kvattn_cache* cache, int64_t sequence) {
  return c::guarded([&] { c::model_of(cache).release(sequence); });
}

kvattn_status* kvattn_sequence_length(const kvattn_cache* cache, int64_t sequence,
                                      int64_t* length) {
  return c::guarded([&] { c::needed("length", length) = c::model_of(cache).length(sequence); });
}

kvattn_status* kvattn_sequence_step_size(const kvattn_cache* cache, int64_t sequence,
                                         const int32_t* ids, int64_t id_count, int64_t* size) {
  return c::guarded([&] {
    c::needed("size", size) =
        c::model_of(cache).step_size(sequence, c::array_of("ids", ids, id_count));
  });
}

kvattn_status* kvattn_sequence_save(const kvattn_cache* cache, int64_t sequence,
                                    const kvattn_file* file) {
  return c::guarded([&] {
    const c::File given = c::to_file(file);
    kvattn::save_prompt(given.path, c::model_of(cache), sequence,
                        {.model = given.model, .fingerprint = given.fingerprint});
  });
}

kvattn_status* kvattn_sequence_load(kvattn_cache* cache, int64_t sequence,
                                    const kvattn_file* file) {
  return c::guarded([&] {
    const c::File given = c::to_file(file);
    kvattn::load_prompt(given.path, c::model_of(cache), sequence,
                        {.model = given.model, .fingerprint = given.fingerprint});
  });
}
