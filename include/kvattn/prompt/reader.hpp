// Reads a prompt file from its start, and verifies the checksum of each part.
#pragma once

#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/options.hpp>
#include <kvattn/prompt/section.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A call that finds a fault records the `cause` and returns false, so that a program without
/// exceptions can call `can_load_prompt` first.
class PromptReader {
 public:
  /// Reads the preamble and the description, which must be for those options and so many layers.
  bool open(const std::string& path, const LoadOptions& options, Index layers) {
    if (!file_.open(path)) return refuse({file_.error()});
    return read_preamble() && read_description(options, layers);
  }

  InputFile& file() { return file_; }
  const std::string& cause() const { return cause_; }
  Index version() const { return preamble_.version; }
  bool has_extras() const { return version() >= prompt_version_with_extras; }
  /// The file offset of the keys and values.
  Index body() const { return body_; }
  PromptInfo& info() { return info_; }
  const LayerRecord& record(Index layer) const { return records_[layer]; }
  const History& history(Index layer) const { return histories_[layer]; }

  /// These two are set by `read_extras`.
  Marks marks() const { return marks_.span(); }
  Index length_of_states() const { return extras_.length; }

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

  bool end_part(const char* name) {
    const std::uint64_t computed = checksum_.value();
    std::uint64_t stored = 0;
    if (!read(&stored)) return false;
    checksum_ = {};
    return stored == computed || refuse({"it is damaged: the checksum of its ", name, " is wrong"});
  }

  /// Reads the last part, whose states must be of these `sizes`.
  bool read_extras(std::span<const Index> sizes) {
    if (has_extras() && !read(&extras_)) return false;
    if (extras_.states != std::ssize(sizes)) {
      return refuse({"it has ", extras_.states, " recurrent states, and the cache ", sizes.size()});
    }
    if (!has_extras()) return true;
    Index state_bytes = 0;
    for (Index i = 0; const Index size : sizes) {
      Index saved = 0;
      if (!read(&saved)) return false;
      if (saved != size) {
        return refuse({"state ", i, " has ", saved, " bytes, and the cache's ", size});
      }
      state_bytes += extras_.length > 0 ? size : 0;
      ++i;
    }
    const Index rest = file_.size() - offset_ - state_bytes - checksum_bytes;
    const Index each = sizeof(TokenMark);
    if (rest < 0 || rest % each != 0 || rest / each != extras_.marks) {
      return refuse({"it is damaged or cut short: its states and marks have another size"});
    }
    const Index marks_start = offset_;
    if (!skip(rest + state_bytes) || !end_part("states and marks")) return false;
    states_start_ = marks_start + rest;
    marks_.zero(extras_.marks);
    if (!file_.read(marks_start,
                    std::as_writable_bytes(std::span(marks_.data(), marks().size())))) {
      return refuse({file_.error()});
    }
    return (marks().are_sound() && extras_.length >= 0 && extras_.length <= largest_size) ||
           refuse({"it is damaged: it has impossible marks or states"});
  }

  /// Returns false if the file has failed.
  bool copy_states(States states) {
    for (Index at = states_start_; const std::span<std::byte> state : states) {
      if (!file_.read(std::exchange(at, at + std::ssize(state)), state)) return false;
    }
    return file_.is_unchanged();
  }

 private:
  /// Adds the next bytes to the checksum, and keeps none.
  bool skip(Index bytes) {
    for (std::byte piece[4096]; bytes > 0; bytes -= Index{sizeof piece}) {
      if (!read(piece, lesser(bytes, sizeof piece))) return false;
    }
    return true;
  }

  template <class T>
  bool read(T* first, Index count = 1) {
    return read(std::as_writable_bytes(std::span(first, to_size(count))));
  }

  bool read_preamble() {
    if (file_.size() == 0) return refuse({"it is empty"});
    const Index known = lesser(file_.size(), sizeof preamble_);
    if (!read(reinterpret_cast<char*>(&preamble_), known)) return false;
    if (std::memcmp(preamble_.magic, prompt_magic, to_size(lesser(known, 8))) != 0) {
      return refuse({"it is not a kvattn prompt file"});
    }
    if (!end_part("preamble")) return false;
    if (preamble_.version < 1 || preamble_.version > prompt_version_with_extras) {
      return refuse({"it has format version ", preamble_.version,
                     ", and this release reads only 1 to ", prompt_version_with_extras});
    }
    const Index rest = file_.size() - offset_;
    if (preamble_.layers < (has_extras() ? 0 : 1) || preamble_.ids < 0 ||
        preamble_.model_bytes < 0 || preamble_.model_bytes > longest_model_name) {
      return refuse({"it is damaged: its preamble has impossible sizes"});
    }
    const bool fits =
        preamble_.layers <= rest / Index{sizeof(LayerRecord)} && preamble_.ids <= rest / 4;
    return fits || refuse({"it is cut short"});
  }

  /// Nothing is allocated for the records or the ids until their checksum is seen to be right.
  bool read_description(const LoadOptions& options, Index layers) {
    const bool has_histories = version() >= 3;  // and a fingerprint
    Index at = offset_;
    Index rest = preamble_.layers * Index{sizeof(LayerRecord)} + 4 * preamble_.ids;
    if (has_histories) {
      rest += preamble_.layers * Index{sizeof(History)} + Index{sizeof info_.fingerprint};
    }
    if (!skip(rest)) return false;
    info_.model.resize(to_size(preamble_.model_bytes));
    if (!read(info_.model.data(), preamble_.model_bytes) || !end_part("description")) return false;
    body_ = offset_;
    if (!options.model.empty() && options.model != info_.model) {
      return refuse(
          {"it is for the model ", in_quotes(info_.model), ", not ", in_quotes(options.model)});
    }
    if (preamble_.layers != layers) {
      return refuse(
          {"it has ", preamble_.layers, " layers, and there are ", layers, " caches to load into"});
    }
    records_.zero(layers);
    histories_.zero(layers);
    info_.tokens.resize(addressable(4 * preamble_.ids) / 4);
    const auto take = [&](auto* first, Index count) {
      const auto bytes = std::as_writable_bytes(std::span(first, to_size(count)));
      return file_.read(std::exchange(at, at + std::ssize(bytes)), bytes);
    };
    if (!take(records_.data(), layers) ||
        (has_histories && (!take(histories_.data(), layers) || !take(&info_.fingerprint, 1))) ||
        !take(info_.tokens.data(), preamble_.ids)) {
      return refuse({file_.error()});
    }
    const std::uint64_t saved = info_.fingerprint;
    return options.fingerprint == 0 || saved == 0 || saved == options.fingerprint ||
           refuse({"it is for another model: the fingerprint of its weights differs"});
  }

  InputFile file_;
  Index offset_ = 0;
  Checksum checksum_;
  std::string cause_;

  Preamble preamble_ = {};
  Buffer<LayerRecord> records_;
  Buffer<History> histories_;
  Index body_ = 0;
  PromptInfo info_;
  ExtrasRecord extras_ = {};
  Buffer<TokenMark> marks_;
  Index states_start_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
