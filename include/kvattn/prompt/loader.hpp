// Reads a prompt file into views: one pass that checks all of it, then one that copies.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/prompt/conversion.hpp>
#include <kvattn/prompt/reader.hpp>
#include <kvattn/view/token_copy.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Its caller finds the room between `check` and `copy`. A step that finds a fault tells the
/// reader, and returns false.
class Loader {
 public:
  Loader(std::string path, Index sequence, const LoadOptions& options)
      : path_(std::move(path)), sequence_(sequence), options_(options) {}

  void add_layer(const CacheView& target) { layers_.push_back({target}); }

  /// Those of the prompt in `options.match`, whose marked tokens match only the same.
  void set_marks(Marks marks) { marks_ = marks; }

  bool check(std::span<const Index> state_sizes = {}) {
    if (!reader_.open(path_, options_, std::ssize(layers_))) return false;
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      if (!check_layer(i, layers_[to_size(i)])) return false;
    }
    return check_size() && check_body(state_sizes) && choose_tokens(!state_sizes.empty());
  }

  PromptReader& reader() { return reader_; }

  /// Throws with the cause that the reader has.
  template <class Kind = FileError>
  [[noreturn]] void refuse() const {
    fail<Kind>({"cannot load '", path_, "': ", reader_.cause()});
  }

  /// The same for a fault of the file, and without allocating first.
  [[noreturn]] void refuse_file(const char* consequence = "") {
    fail<FileError>({"cannot load '", path_, "': ", reader_.file().error(), consequence});
  }

  /// What the file offers a layer. The caller may free more of those tokens, before `stage`.
  Extent& extent(Index layer) { return layers_[to_size(layer)].extent; }

  /// How many of the file's tokens its ids surely describe.
  Index described() {
    const Index ids = std::ssize(reader_.info().tokens);
    Index most = ids;
    for (const Layer& layer : layers_) {
      if (is_pooled(layer)) continue;
      most = lesser(most, layer.saved.history.described_by(ids, layer.saved.extent.length));
    }
    return most;
  }

  /// Reads the layers whose keys are converted, and prepares their copies. No target changes yet.
  void stage() {
    bool has_any = false;
    for (Layer& layer : layers_) {
      if (!layer.staging) continue;
      const Index length = layer.extent.length;
      layer.staging->grow(greater(1, length));
      const Replacement whole(*layer.staging, 0, layer.saved.extent.prefix(length));
      whole.prepare();
      whole.apply({});
      has_any = true;
    }
    if (!has_any) return;
    if (!copy_body(/*staged=*/true)) refuse_file();
    for (const Layer& layer : layers_) {
      if (!layer.staging) continue;
      conversions_.emplace_back(layer.view(), find_sequence(layer.view(), 0), layer.target,
                                layer.extent, TokenCopy::Overflow::clamp);
    }
  }

  /// Fills the targets, whose sequences have their extents. Returns false if the file has failed.
  bool copy() {
    if (!copy_body(/*staged=*/false)) return false;
    for (const TokenCopy& conversion : conversions_) conversion.write(sequence_);
    return true;
  }

 private:
  struct Layer {
    CacheView target;
    std::optional<AnyDenseCache> staging = {};  // if its keys are converted
    SavedSequence saved = {};
    Index window = 0;    // of the cache that it was saved from
    Extent extent = {};  // what the target takes

    /// The cache that the file is read into, and the sequence there.
    CacheView view() const { return staging ? staging->view() : target; }
    Index id(Index sequence) const { return staging ? 0 : sequence; }
    /// If above 1, it has a model's pooled index keys, and the first layer has their tokens.
    Index pool() const { return target.owner.pool; }
  };

  /// Whether it has index keys that each stand for several tokens, and so tells nothing of the ids.
  bool is_pooled(const Layer& layer) const {
    if (!layer.target.values.is_absent()) return false;
    return std::any_of(layers_.begin(), layers_.end(), [&](const Layer& other) {
      return other.saved.extent.length > layer.saved.extent.length;
    });
  }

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
    Index size = reader_.body() + checksum_bytes;
    for_all_sections([&](Index, const Section& section, Index start) {
      size = start + section.bytes() + checksum_bytes;
      buffer_.reset(section.chunk_bytes());
      return true;
    });
    const Index found = reader_.file().size();
    return size == found || (size < found && reader_.has_extras()) ||
           reader_.refuse({found < size ? "it is cut short" : "it is damaged", ": it has ", found,
                           " bytes, and its description calls for ", size});
  }

  bool check_body(std::span<const Index> state_sizes) {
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
    if (!reader_.read_extras(state_sizes)) return false;
    return reader_.file().is_unchanged() || reader_.refuse({reader_.file().error()});
  }

  /// The longest prefix, up to `wanted` tokens, from which a layer can resume without loss.
  static Index usable_prefix(const Layer& layer, Index wanted) {
    const Extent& saved = layer.saved.extent;
    if (wanted >= saved.length || layer.pool() > 1) return wanted;
    wanted = lossless_prefix(layer.view(), layer.saved.history, saved.length, wanted);
    Retention needed = layer.target.owner.retention;
    if (needed.window == 0) needed = {layer.window};
    if (needed.window == 0) needed = {saved.length - saved.freed.end};  // the widest possible
    return needed.is_met_by(saved.prefix(wanted)) ? wanted : saved.freed.first;
  }

  /// The longest common prefix of the saved and the `wanted` ids from which all layers can resume.
  Index matched_tokens(std::span<const std::int32_t> wanted, bool has_states) {
    const std::vector<std::int32_t>& saved = reader_.info().tokens;
    const Marks marks = reader_.marks();
    const Index most = lesser(lesser(described(), std::ssize(wanted)),
                              lesser(marks.first_difference(marks_), marks.first_private()));
    Index common = 0;
    while (common < most && saved[to_size(common)] == wanted[to_size(common)]) ++common;
    common = marks.whole_prefix(common);
    for (Index i = 0; i < std::ssize(layers_); ++i) {
      const Index usable = usable_prefix(layers_[to_size(i)], common);
      if (usable < common) i = -1;  // start over: earlier layers may not allow this length
      common = usable;
    }
    return has_states && common < reader_.length_of_states() ? 0 : common;
  }

  bool choose_tokens(bool has_states) {
    PromptInfo& info = reader_.info();
    const Index ids = std::ssize(info.tokens);
    const Index most = options_.match ? matched_tokens(*options_.match, has_states) : largest_size;
    bool follows_ids = false;
    if (has_states) info.length = lesser(most, reader_.length_of_states());
    for (Layer& layer : layers_) {
      const Index saved = layer.saved.extent.length;
      layer.extent = layer.saved.extent.prefix(lesser(most / layer.pool(), saved));
      if (layer.pool() > 1) {
        if (saved == layers_[0].saved.extent.length / layer.pool()) continue;
        return reader_.refuse({"its index keys are not for pools of ", layer.pool(), " tokens"});
      }
      if (has_states && saved != reader_.length_of_states()) {
        return reader_.refuse({"it is damaged: its states and its keys differ in length"});
      }
      if (options_.match && ids == 0 && saved > 0 && reader_.marks().empty()) {
        return reader_.refuse({"it has no ids to match; save it with options.tokens"});
      }
      info.length = greater(info.length, layer.extent.length);
      follows_ids = follows_ids || (ids > 0 && layer.extent.length == ids);
    }
    if (follows_ids) info.length = ids;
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
      *sequence.history = layer.saved.history;
      refill_tail({view.keys, sequence}, layer.saved.first_in_tail(view.keys));
      mend_after_cut(view, sequence, layer.saved.extent.length);
    }
    return true;
  }

  std::string path_;
  Index sequence_;
  LoadOptions options_;
  Marks marks_;
  std::vector<Layer> layers_;
  std::vector<TokenCopy> conversions_;
  PromptReader reader_;
  Buffer<std::byte> buffer_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
