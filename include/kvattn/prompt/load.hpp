// Loads a prompt file: one pass that checks all of it, then one that copies.
#pragma once

#include <kvattn/cache/copy_sequence.hpp>
#include <kvattn/core/overlap.hpp>
#include <kvattn/prompt/conversion.hpp>
#include <kvattn/prompt/reader.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Checks and loads one file. A step that finds a fault tells the reader, and returns false.
class Loader {
 public:
  /// Throws ArgumentError for layers that no file could load into.
  Loader(List<CacheRef> layers, Index sequence, const LoadOptions& options)
      : sequence_(sequence), options_(options) {
    check_range("the number of layers", std::ssize(layers), 1);
    layers_.reserve(layers.size());
    for (const CacheRef& cache : layers) {
      layers_.push_back({cache, Replacement::view_for_writing(cache, sequence)});
    }
    const auto same = find_overlap(std::ssize(layers_), [&](Index layer) {
      const Index address = address_of(layers_[to_size(layer)].target.keys.planes.codes);
      return Claim{address, address, layer};
    });
    if (!same) return;
    fail({"layers ", same->earlier, " and ", same->later,
          " are the same cache; list each cache once"});
  }

  bool check(const std::string& path) {
    if (!reader_.open(path, options_, std::ssize(layers_))) return false;
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      if (!check_layer(i, layers_[to_size(i)])) return false;
    }
    return check_size() && check_body() && choose_tokens();
  }

  PromptInfo load(const std::string& path) {
    if (!check(path)) {
      if (lacks_room_) fail<CapacityError>({"cannot load '", path, "': ", reader_.cause()});
      fail<FileError>({"cannot load '", path, "': ", reader_.cause()});
    }
    std::vector<SequenceCopy> conversions;
    if (!stage(conversions)) {
      fail<FileError>({"cannot load '", path, "': ", reader_.file().error()});
    }
    for (const Replacement& replacement : replacements_.span()) replacement.prepare();
    for (Index i = 0; i < replacements_.size(); ++i) {
      const Layer& layer = layers_[to_size(i)];
      if (!layer.staging) replacements_[i].apply(layer.saved.history);
    }
    if (!copy_body(/*staged=*/false)) {
      for (const Replacement& replacement : replacements_.span()) replacement.abandon();
      // `refuse` allocates, and an out-of-memory error would not say that the sequence is empty.
      fail<FileError>({"cannot load '", path, "': ", reader_.file().error(),
                       "; the sequence is now empty in every layer"});
    }
    for (const SequenceCopy& conversion : conversions) conversion.apply();
    return std::move(reader_.info());
  }

 private:
  struct Layer {
    CacheRef cache;
    CacheView target;
    std::optional<AnyDenseCache> staging = {};  // if its keys are converted
    SavedSequence saved = {};
    Index window = 0;  // of the cache that it was saved from

    /// The cache that the file is read into, and the sequence there.
    CacheView view() const { return staging ? staging->view() : target; }
    Index id(Index sequence) const { return staging ? 0 : sequence; }
  };

  bool check_layer(Index i, Layer& layer) {
    const LayerRecord& saved = reader_.record(i);
    const LayerRecord own = LayerRecord::of(layer.target, {});
    const auto shape = [](const LayerRecord& record) {
      return describe_shape(record.heads, record.keys.dim, record.values.dim);
    };
    const auto damaged = [&] {
      return reader_.refuse({"it is damaged: layer ", i, " has impossible sizes"});
    };
    if (!saved.is_sound()) return damaged();
    if (shape(saved) != shape(own)) {
      return reader_.refuse(
          {"layer ", i, " has another shape: ", shape(saved), ", and the cache ", shape(own)});
    }
    if (saved.keys != own.keys && saved.values == own.values) {
      const auto keys = convertible_keys(saved, layer.target, reader_.version());
      if (keys) layer.staging = staging_cache(*keys, layer.target);
    }
    const CacheView view = layer.view();
    if (!layer.staging && (saved.keys != own.keys || saved.values != own.values)) {
      return reader_.refuse({"layer ", i, " has another format: keys ", saved.keys.format_name(),
                             " and values ", saved.values.format_name(), ", and the cache ",
                             own.keys.format_name(), " and ", own.values.format_name()});
    }
    const History& history = reader_.history(i);
    if (!is_sound(history, saved.extent.length, view.keys)) return damaged();
    layer.saved = {saved.extent, history, reader_.version()};
    layer.saved.history.decoded_end =
        greater(history.decoded_end, layer.saved.first_in_tail(view.keys));
    if (reader_.version() < 3) layer.saved.history.first_cut = History::unknown;
    layer.window = saved.window;
    const Retention& kept = layer.target.owner.retention;
    return kept.is_met_by(saved.extent) ||
           reader_.refuse(
               {"layer ", i, " has too narrow a window: ", describe_lack(saved.extent, kept)});
  }

  /// Calls `use(layer number, section, file offset)` for each section, while that returns true.
  template <class Use>
  bool for_all_sections(Use use) const {
    Index start = reader_.body();
    bool goes_on = true;
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[to_size(i)];
      for_sections(layer.view(), layer.id(sequence_), layer.saved, [&](const Section& section) {
        goes_on = goes_on && use(i, section, start);
        start = lesser(start + section.bytes(), largest_size);
      });
    }
    return goes_on;
  }

  bool check_size() {
    Index size = 0;
    for_all_sections([&](Index, const Section& section, Index start) {
      size = start + section.bytes() + checksum_bytes;
      buffer_.reset(section.chunk_bytes());
      return true;
    });
    const Index found = reader_.file().size();
    return size == found ||
           reader_.refuse({found < size ? "it is cut short" : "it is damaged", ": it has ", found,
                           " bytes, and its description calls for ", size});
  }

  bool check_body() {
    bool sound = true;
    const bool whole = for_all_sections([&](Index, const Section& section, Index) {
      return section.for_chunks({0, section.bytes()}, buffer_, [&](Index, auto chunk) {
        if (!reader_.read(chunk)) return false;
        sound = sound && section.is_sound(chunk);
        return true;
      });
    });
    if (!whole || !reader_.end_part("keys and values")) return false;
    if (!sound) return reader_.refuse({"it is damaged: it holds numbers that no cache can"});
    return reader_.file().is_unchanged() || reader_.refuse({reader_.file().error()});
  }

  /// The longest prefix, up to `wanted` tokens, from which a layer can resume without loss.
  static Index usable_prefix(const Layer& layer, Index wanted) {
    const Extent& saved = layer.saved.extent;
    if (wanted >= saved.length) return wanted;
    wanted = lossless_prefix(layer.view(), layer.saved.history, saved.length, wanted);
    Retention needed = layer.target.owner.retention;
    if (needed.window == 0) needed = {layer.window};
    if (needed.window == 0) needed = {saved.length - saved.freed.end};  // the widest possible
    return needed.is_met_by(saved.prefix(wanted)) ? wanted : saved.freed.first;
  }

  /// The longest common prefix of the `saved` and the `wanted` ids from which all layers can
  /// resume.
  Index matched_tokens(std::span<const std::int32_t> saved,
                       std::span<const std::int32_t> wanted) const {
    Index most = lesser(std::ssize(saved), std::ssize(wanted));
    for (const Layer& layer : layers_) {
      most = lesser(most,
                    layer.saved.history.described_by(std::ssize(saved), layer.saved.extent.length));
    }
    Index common = 0;
    while (common < most && saved[to_size(common)] == wanted[to_size(common)]) ++common;
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      const Index usable = usable_prefix(layers_[to_size(i)], common);
      if (usable < common) i = -1;  // start over: earlier layers may not allow this length
      common = usable;
    }
    return common;
  }

  bool choose_tokens() {
    PromptInfo& info = reader_.info();
    const Index ids = std::ssize(info.tokens);
    const Index most = options_.match ? matched_tokens(info.tokens, *options_.match) : largest_size;
    bool follows_ids = false;
    replacements_.reset(std::ssize(layers_));
    for (const Layer& layer : layers_) {
      const Extent extent = layer.saved.extent.prefix(lesser(most, layer.saved.extent.length));
      const std::string shortage = replacements_.add({layer.cache, sequence_, extent}).shortage();
      if (!shortage.empty()) {
        lacks_room_ = true;
        return reader_.refuse({"in layer ", replacements_.size() - 1, ", ", shortage});
      }
      if (options_.match && ids == 0 && layer.saved.extent.length > 0) {
        return reader_.refuse({"it has no ids to match; save it with options.tokens"});
      }
      info.length = greater(info.length, extent.length);
      follows_ids = follows_ids || (ids > 0 && extent.length == ids);
    }
    if (follows_ids) info.length = ids;
    return true;
  }

  /// Reads the layers whose keys are converted, and prepares their copies. No cache changes yet.
  bool stage(std::vector<SequenceCopy>& conversions) {
    bool has_any = false;
    for (Index i = 0; i < replacements_.size(); ++i) {
      Layer& layer = layers_[to_size(i)];
      if (!layer.staging) continue;
      const Index length = replacements_[i].extent().length;
      layer.staging->grow(greater(1, length));
      const Replacement whole(*layer.staging, 0, layer.saved.extent.prefix(length));
      whole.prepare();
      whole.apply(layer.saved.history);
      has_any = true;
    }
    if (!has_any) return true;
    if (!copy_body(/*staged=*/true)) return false;
    for (const Layer& layer : layers_) {
      if (!layer.staging) continue;
      conversions.emplace_back(layer.view(), 0, layer.cache, sequence_).clamp_keys();
      conversions.back().prepare();
    }
    return true;
  }

  /// Reads the layers that are `staged`, or the others. Their sequences have their new extents.
  bool copy_body(bool staged) {
    const bool whole = for_all_sections([&](Index i, const Section& section, Index start) {
      const Layer& layer = layers_[to_size(i)];
      if (layer.staging.has_value() != staged) return true;
      const auto copy = [&](Index at, std::span<std::byte> chunk) {
        return section.load(reader_.file(), start + at, at, chunk);
      };
      const auto [first, last] = section.needed_bytes();
      return section.for_chunks(first, buffer_, copy) && section.for_chunks(last, buffer_, copy);
    });
    if (!whole || !reader_.file().is_unchanged()) return false;
    for (const Layer& layer : layers_) {
      if (layer.staging.has_value() != staged) continue;
      const CacheView view = layer.view();
      const SequenceMap sequence = find_sequence(view, layer.id(sequence_));
      refill_tail({view.keys, sequence}, layer.saved.first_in_tail(view.keys));
      mend_after_cut(view, sequence.id, layer.saved.extent.length);
    }
    return true;
  }

  Index sequence_;
  LoadOptions options_;
  std::vector<Layer> layers_;
  PromptReader reader_;
  Buffer<std::byte> buffer_;
  Buffer<Replacement> replacements_;
  bool lacks_room_ = false;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Replaces `sequence` of every layer with what a file holds. The caches need the file's shapes and
/// formats, but may be dense or paged, in any layout and size. Throws FileError for a file that is
/// damaged or does not fit them, and CapacityError for lack of room; no layer has then changed.
inline PromptInfo load_prompt(const std::string& path, detail::List<CacheRef> layers,
                              Index sequence, const LoadOptions& options = {}) {
  return detail::allocating([&] { return detail::Loader(layers, sequence, options).load(path); });
}

/// Whether `load_prompt` would succeed. It reads the whole file. Throws CapacityError for lack of
/// memory.
inline bool can_load_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                            const LoadOptions& options = {}) {
  return detail::allocating([&] { return detail::Loader(layers, sequence, options).check(path); });
}

}  // namespace kvattn::inline KVATTN_ABI
