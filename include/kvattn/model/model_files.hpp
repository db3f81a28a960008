// Saves and loads a `ModelCache`'s sequence as a prompt file, with its ids, marks and states.
#pragma once

#include <kvattn/model/entry_load.hpp>
#include <kvattn/model/model_cache.hpp>
#include <kvattn/prompt/save.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline void save_entry(const std::string& path, const ModelSequences& model, Index id,
                       SaveOptions options) {
  const Entry& entry = model.find(id);
  Buffer<std::int32_t> ids;
  ids.zero(entry.offered());
  entry.place.read(ids.data());
  const TokenIds given = options.tokens;
  const Index spare = std::ssize(given) - entry.length;
  if (given.empty()) {
    options.tokens = ids.span();
  } else if (spare < 0 || spare > 1 ||
             !std::equal(ids.span().begin(), ids.span().end(), given.begin())) {
    fail({"options.tokens are not the ", entry.length, " ids of sequence ", id,
          "; leave them out, as the cache has its own"});
  }
  const FileLayers layers(model.memory());
  const auto states = layers.states_of(model.memory(), entry);
  const Marks marks = entry.all_marks();
  EntryReader reader(model.memory(), entry, id);
  save_layers(path, layers.with_keys.size(),
              [&](Index i) { return reader.view(layers.with_keys[i]); }, id, options,
              {entry.length, layers.state_sizes.span(), states.span(), marks.before(entry.length)});
}

struct ModelFiles {
  static ModelSequences& of(const ModelCache& cache) { return cache.model(); }
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// As for a list of layers. The file gets the ids that the cache would offer for reuse, unless
/// `options.tokens` has all of the sequence's.
inline void save_prompt(const std::string& path, const ModelCache& cache, Index sequence,
                        const SaveOptions& options = {}) {
  detail::allocating(
      [&] { detail::save_entry(path, detail::ModelFiles::of(cache), sequence, options); });
}

/// Replaces a live sequence, which keeps its scope, or starts one in scope 0. Later prompts reuse
/// it like any other. Throws FileError or CapacityError, and no live sequence has then changed.
///
/// It needs room for the file beside the old sequence, whose later marks it keeps. With `match`, it
/// stops at the first mark that differs from the old sequence's, and loads a model with states
/// whole or not at all. It refuses layers of different lengths, layers of one format that were cut
/// apart from each other, and a window's tokens for a layer without a window.
inline PromptInfo load_prompt(const std::string& path, ModelCache& cache, Index sequence,
                              const LoadOptions& options = {}) {
  return detail::allocating([&] {
    return detail::EntryLoad(path, detail::ModelFiles::of(cache), sequence, options).run();
  });
}

inline bool can_load_prompt(const std::string& path, const ModelCache& cache, Index sequence,
                            const LoadOptions& options = {}) {
  return detail::allocating([&] {
    return detail::EntryLoad(path, detail::ModelFiles::of(cache), sequence, options).is_possible();
  });
}

}  // namespace kvattn::inline KVATTN_ABI
