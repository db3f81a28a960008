// Loads a prompt file into dense and paged caches.
#pragma once

#include <kvattn/core/overlap.hpp>
#include <kvattn/prompt/loader.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class LayersLoad {
 public:
  /// Throws ArgumentError for layers that no file could load into.
  LayersLoad(const std::string& path, List<CacheRef> layers, Index sequence,
             const LoadOptions& options)
      : layers_(layers), sequence_(sequence), loader_(path, sequence, options) {
    check_range("the number of layers", std::ssize(layers), 1);
    for (const CacheRef& cache : layers) {
      loader_.add_layer(Replacement::view_for_writing(cache, sequence));
    }
    const auto same = find_overlap(std::ssize(layers), [&](Index layer) {
      const Index address = address_of(layers[to_size(layer)].view().keys.planes.codes);
      return Claim{address, address, layer};
    });
    if (!same) return;
    fail({"layers ", same->earlier, " and ", same->later,
          " are the same cache; list each cache once"});
  }

  bool is_possible() { return loader_.check() && find_room(); }

  PromptInfo run() {
    if (!loader_.check()) loader_.refuse();
    if (!find_room()) loader_.refuse<CapacityError>();
    loader_.stage();
    for (const Replacement& replacement : replacements_.span()) replacement.prepare();
    for (const Replacement& replacement : replacements_.span()) replacement.apply({});
    if (!loader_.copy()) {
      for (const Replacement& replacement : replacements_.span()) replacement.abandon();
      loader_.refuse_file("; the sequence is now empty in every layer");
    }
    return std::move(loader_.reader().info());
  }

 private:
  bool find_room() {
    replacements_.reset(std::ssize(layers_));
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      const Replacement& own =
          replacements_.add({layers_[to_size(i)], sequence_, loader_.extent(i)});
      loader_.extent(i) = own.extent();
      const std::string shortage = own.shortage();
      if (!shortage.empty()) return loader_.reader().refuse({"in layer ", i, ", ", shortage});
    }
    return true;
  }

  List<CacheRef> layers_;
  Index sequence_;
  Loader loader_;
  Buffer<Replacement> replacements_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Replaces `sequence` of every layer with what a file holds. The caches need the file's shapes and
/// formats, but may be dense or paged, in any layout and size. Throws FileError for a file that is
/// damaged or does not fit them, and CapacityError for lack of room; no layer has then changed.
inline PromptInfo load_prompt(const std::string& path, detail::List<CacheRef> layers,
                              Index sequence, const LoadOptions& options = {}) {
  return detail::allocating(
      [&] { return detail::LayersLoad(path, layers, sequence, options).run(); });
}

/// Whether `load_prompt` would succeed. It reads the whole file. Throws CapacityError for lack of
/// memory.
inline bool can_load_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                            const LoadOptions& options = {}) {
  return detail::allocating(
      [&] { return detail::LayersLoad(path, layers, sequence, options).is_possible(); });
}

}  // namespace kvattn::inline KVATTN_ABI
