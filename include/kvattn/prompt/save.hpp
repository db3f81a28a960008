// Saves a sequence's layers as a prompt file.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/options.hpp>
#include <kvattn/prompt/records.hpp>
#include <kvattn/prompt/section.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Writes the parts of a file, each followed by its checksum.
class Saver {
 public:
  explicit Saver(const std::string& path) : file_(path) {}

  void write(std::span<const std::byte> bytes) {
    checksum_.add(bytes);
    file_.write(bytes);
  }

  void write(const Section& section, const SequenceMap& sequence) {
    buffer_.reset(section.chunk_bytes());
    for_chunks(section, {0, section.bytes()}, buffer_, [&](Index at, std::span<std::byte> chunk) {
      section.save(sequence, at, chunk);
      write(chunk);
      return true;
    });
  }

  void end_part() { file_.write(bytes_of(std::exchange(checksum_, {}).value())); }
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  Checksum checksum_;
  Buffer<std::byte> buffer_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Saves `sequence` of every layer, as it is stored. The file appears whole or not at all: after a
/// FileError or a crash, an older one is as it was.
inline void save_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                        const SaveOptions& options = {}) {
  detail::check_range("the number of layers", std::ssize(layers), 1);
  detail::check_range("the length of options.model", std::ssize(options.model), 0,
                      detail::longest_model_name);
  detail::Buffer<detail::LayerRecord> records;
  records.reset(std::ssize(layers));
  for (const CacheRef& layer : layers) {
    const CacheView view = layer.view();
    detail::check_view(view);
    records.add(detail::LayerRecord::of(view, detail::find_sequence(view, sequence).extent));
  }
  detail::Preamble preamble{{},
                            detail::prompt_version,
                            std::ssize(layers),
                            std::ssize(options.model),
                            std::ssize(options.tokens)};
  std::memcpy(preamble.magic, detail::prompt_magic, sizeof preamble.magic);

  detail::Saver saver(path);
  saver.write(detail::bytes_of(preamble));
  saver.end_part();
  saver.write(std::as_bytes(records.span()));
  saver.write(std::as_bytes(options.tokens));
  saver.write(std::as_bytes(std::span(options.model)));
  saver.end_part();
  for (const CacheRef& layer : layers) {
    const CacheView view = layer.view();
    const detail::SequenceMap map = detail::find_sequence(view, sequence);
    for (const detail::Section& section : sections_of(view, map, map.extent)) {
      saver.write(section, map);
    }
  }
  saver.end_part();
  saver.commit();
}

}  // namespace kvattn::inline KVATTN_ABI
