// Loads a prompt file: one pass that checks all of it, then one that copies.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/core/overlap.hpp>
#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/options.hpp>
#include <kvattn/prompt/records.hpp>
#include <kvattn/prompt/section.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Checks and loads one file. A step that finds a fault records the cause and returns false, so
/// that a program without exceptions can call `can_load_prompt` first.
class Loader {
 public:
  /// Throws ArgumentError for layers that no file could load into.
  Loader(List<CacheRef> layers, Index sequence, const LoadOptions& options)
      : layers_(layers), sequence_(sequence), options_(options) {
    check_range("the number of layers", std::ssize(layers), 1);
    views_.reset(std::ssize(layers));
    for (const CacheRef& layer : layers) views_.add(Replacement::view_for_writing(layer, sequence));
    const auto same = find_overlap(views_.size(), [&](Index layer) {
      const Index address = address_of(views_[layer].keys.planes.codes);
      return Claim{address, address, layer};
    });
    if (!same) return;
    fail({"layers ", same->earlier, " and ", same->later,
          " are the same cache; list each cache once"});
  }

  bool check(const std::string& path) {
    if (!file_.open(path)) return refuse({file_.error()});
    return read_preamble() && read_description() && check_layers() && check_size() &&
           check_body() && choose_tokens();
  }

  PromptInfo load(const std::string& path) {
    if (!check(path)) {
      if (lacks_room_) fail<CapacityError>({"cannot load '", path, "': ", cause_});
      fail<FileError>({"cannot load '", path, "': ", cause_});
    }
    for (const Replacement& replacement : replacements_.span()) replacement.prepare();
    for (const Replacement& replacement : replacements_.span()) replacement.commit();
    if (!copy_body() || !file_.is_unchanged()) {
      for (const Replacement& replacement : replacements_.span()) replacement.abandon();
      // `refuse` allocates, and an out-of-memory error would not say that the sequence is empty.
      fail<FileError>({"cannot load '", path, "': ", file_.error(),
                       "; the sequence is now empty in every layer"});
    }
    for (Index i = 0; i < views_.size(); ++i) {
      refill_exact_runs(views_[i], sequence_, records_[i].extent.length);
    }
    return std::move(info_);
  }

 private:
  bool refuse(std::initializer_list<Piece> cause) {
    cause_ = join(cause);
    return false;
  }

  /// Reads the next bytes of the file, and adds them to the current part's checksum.
  bool read(std::span<std::byte> to) {
    if (std::ssize(to) > file_.size() - offset_) return refuse({"it is cut short"});
    if (!file_.read(offset_, to)) return refuse({file_.error()});
    offset_ += std::ssize(to);
    checksum_.add(to);
    return true;
  }

  template <class T>
  bool read(T* first, Index count = 1) {
    return read(std::as_writable_bytes(std::span(first, to_size(count))));
  }

  bool end_part(const char* name) {
    const std::uint64_t computed = checksum_.value();
    std::uint64_t stored = 0;
    if (!read(&stored)) return false;
    checksum_ = {};
    return stored == computed || refuse({"it is damaged: the checksum of its ", name, " is wrong"});
  }

  bool read_preamble() {
    if (file_.size() == 0) return refuse({"it is empty"});
    const Index known = lesser(file_.size(), sizeof preamble_);
    if (!read(reinterpret_cast<char*>(&preamble_), known)) return false;
    if (std::memcmp(preamble_.magic, prompt_magic, to_size(lesser(known, 8))) != 0) {
      return refuse({"it is not a kvattn prompt file"});
    }
    if (!end_part("preamble")) return false;
    if (preamble_.version < 1 || preamble_.version > newest_prompt_version) {
      return refuse({"it has format version ", preamble_.version,
                     ", and this release reads only 1 to ", newest_prompt_version});
    }
    const Index rest = file_.size() - offset_;
    if (preamble_.layers < 1 || preamble_.ids < 0 || preamble_.model_bytes < 0 ||
        preamble_.model_bytes > longest_model_name) {
      return refuse({"it is damaged: its preamble has impossible sizes"});
    }
    const bool fits =
        preamble_.layers <= rest / Index{sizeof(LayerRecord)} && preamble_.ids <= rest / 4;
    return fits || refuse({"it is cut short"});
  }

  /// Nothing is allocated for the records or the ids until their checksum is seen to be right.
  bool read_description() {
    const Index start = offset_;
    const Index record_bytes = preamble_.layers * Index{sizeof(LayerRecord)};
    std::byte piece[4096];
    for (Index rest = record_bytes + 4 * preamble_.ids; rest > 0; rest -= Index{sizeof piece}) {
      if (!read(piece, lesser(rest, sizeof piece))) return false;
    }
    info_.model.resize(to_size(preamble_.model_bytes));
    if (!read(info_.model.data(), preamble_.model_bytes) || !end_part("description")) return false;
    if (!options_.model.empty() && options_.model != info_.model) {
      return refuse(
          {"it is for the model ", in_quotes(info_.model), ", not ", in_quotes(options_.model)});
    }
    if (preamble_.layers != views_.size()) {
      return refuse({"it has ", preamble_.layers, " layers, and there are ", views_.size(),
                     " caches to load into"});
    }
    records_.zero(preamble_.layers);
    info_.tokens.resize(addressable(4 * preamble_.ids) / 4);
    body_ = offset_;
    const auto records = std::span(records_.data(), to_size(records_.size()));
    return (file_.read(start, std::as_writable_bytes(records)) &&
            file_.read(start + record_bytes, std::as_writable_bytes(std::span(info_.tokens)))) ||
           refuse({file_.error()});
  }

  bool check_layers() {
    for (Index i = 0; i < records_.size(); ++i) {
      const LayerRecord& saved = records_[i];
      const LayerRecord own = LayerRecord::of(views_[i], {});
      const auto shape = [](const LayerRecord& layer) {
        return describe_shape(layer.heads, layer.keys.dim, layer.values.dim);
      };
      const bool same_formats = saved.keys == own.keys && saved.values == own.values;
      const Index multiple = freeing_multiple(*views_[i].keys.info, *views_[i].values.info);
      if (!saved.is_sound(same_formats ? multiple : block_tokens)) {
        return refuse({"it is damaged: layer ", i, " has impossible sizes"});
      }
      if (shape(saved) != shape(own)) {
        return refuse(
            {"layer ", i, " has another shape: ", shape(saved), ", and the cache ", shape(own)});
      }
      if (!same_formats) {
        return refuse({"layer ", i, " has another format: keys ", saved.keys.format_name(),
                       " and values ", saved.values.format_name(), ", and the cache ",
                       own.keys.format_name(), " and ", own.values.format_name()});
      }
      if (const Retention& kept = views_[i].ledger.retention; !kept.is_met_by(saved.extent)) {
        return refuse(
            {"layer ", i, " has too narrow a window: ", describe_lack(saved.extent, kept)});
      }
    }
    return preamble_.version == prompt_version(records_.span()) ||
           refuse(
               {"it is damaged: its formats are not those of format version ", preamble_.version});
  }

  /// Calls `use(layer, section, file offset)` for each section, while that returns true.
  template <class Use>
  bool for_all_sections(Use use) const {
    Index start = body_;
    bool goes_on = true;
    for (Index i = 0; i < records_.size(); ++i) {
      for_sections(views_[i], sequence_, records_[i].extent, [&](const Section& section) {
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
    return size == file_.size() ||
           refuse({file_.size() < size ? "it is cut short" : "it is damaged", ": it has ",
                   file_.size(), " bytes, and its description calls for ", size});
  }

  bool check_body() {
    bool sound = true;
    const bool whole = for_all_sections([&](Index, const Section& section, Index) {
      return section.for_chunks({0, section.bytes()}, buffer_, [&](Index, auto chunk) {
        if (!read(chunk)) return false;
        sound = sound && section.is_sound(chunk);
        return true;
      });
    });
    if (!whole || !end_part("keys and values")) return false;
    if (!sound) return refuse({"it is damaged: it holds numbers that no cache can"});
    return file_.is_unchanged() || refuse({file_.error()});
  }

  /// The longest prefix, up to `wanted` tokens, from which a layer can resume without loss.
  Index usable_prefix(Index layer, Index wanted) const {
    const Extent& saved = records_[layer].extent;
    if (wanted >= saved.length) return wanted;
    for (const StoreView* const store : {&views_[layer].keys, &views_[layer].values}) {
      wanted = lossless_prefix(*store->info, saved.length, wanted);
    }
    Retention needed = views_[layer].ledger.retention;
    if (needed.window == 0) needed = {records_[layer].window};
    if (needed.window == 0) needed = {saved.length - saved.freed.end};  // the widest possible
    return needed.is_met_by(saved.prefix(wanted)) ? wanted : saved.freed.first;
  }

  /// The longest common prefix of the saved and the new ids from which every layer can resume.
  Index matched_tokens() const {
    const std::span<const std::int32_t> ids = *options_.match;
    const Index most = lesser(std::ssize(ids), std::ssize(info_.tokens));
    Index shared = 0;
    while (shared < most && ids[to_size(shared)] == info_.tokens[to_size(shared)]) ++shared;
    for (Index i = 0; i < records_.size(); ++i) {
      const Index usable = usable_prefix(i, shared);
      if (usable < shared) i = -1;  // start over: earlier layers may not allow this length
      shared = usable;
    }
    return shared;
  }

  bool choose_tokens() {
    const Index most = options_.match ? matched_tokens() : largest_size;
    bool follows_ids = false;
    replacements_.reset(records_.size());
    for (Index i = 0; i < records_.size(); ++i) {
      const Extent extent = records_[i].extent.prefix(lesser(most, records_[i].extent.length));
      replacements_.add({layers_[to_size(i)], sequence_, extent});
      if (const std::string shortage = replacements_[i].shortage(); !shortage.empty()) {
        lacks_room_ = true;
        return refuse({"in layer ", i, ", ", shortage});
      }
      if (options_.match && preamble_.ids == 0 && records_[i].extent.length > 0) {
        return refuse({"it has no ids to match; save it with options.tokens"});
      }
      info_.length = greater(info_.length, extent.length);
      follows_ids = follows_ids || (preamble_.ids > 0 && extent.length == preamble_.ids);
    }
    if (follows_ids) info_.length = preamble_.ids;
    return true;
  }

  bool copy_body() {
    return for_all_sections([&](Index layer, const Section& section, Index start) {
      const auto copy = [&](Index at, std::span<std::byte> chunk) {
        return section.load(file_, start + at, at, chunk);
      };
      const auto [first, last] = replacements_[layer].extent().held();
      return section.for_chunks(section.bytes_of(first), buffer_, copy) &&
             section.for_chunks(section.bytes_of(last), buffer_, copy);
    });
  }

  List<CacheRef> layers_;
  Index sequence_;
  LoadOptions options_;
  Buffer<CacheView> views_;

  InputFile file_;
  Index offset_ = 0;
  Checksum checksum_;
  Buffer<std::byte> buffer_;
  std::string cause_;
  bool lacks_room_ = false;

  Preamble preamble_ = {};
  Buffer<LayerRecord> records_;
  Index body_ = 0;  // the file offset of the keys and values
  Buffer<Replacement> replacements_;
  PromptInfo info_;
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
