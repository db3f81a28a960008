// Saves a sequence's layers as a prompt file.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/options.hpp>
#include <kvattn/prompt/records.hpp>
#include <kvattn/prompt/section.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Writes the parts of a file, each followed by its checksum. It allocates nothing once the file
/// exists, so that a program without exceptions, which would abort then, leaves no file behind.
class Saver {
 public:
  /// `chunk` has room for a chunk of any section.
  Saver(const std::string& path, Buffer<std::byte> chunk)
      : buffer_(std::move(chunk)), file_(path) {}

  void write(std::span<const std::byte> bytes) {
    checksum_.add(bytes);
    file_.write(bytes);
  }

  void write(const Section& section) {
    for_chunks(section, {0, section.bytes()}, buffer_, [&](Index at, std::span<std::byte> chunk) {
      section.save(at, chunk);
      write(chunk);
      return true;
    });
  }

  void end_part() { file_.write(bytes_of(std::exchange(checksum_, {}).value())); }
  void commit() { file_.commit(); }

 private:
  Buffer<std::byte> buffer_;
  AtomicFile file_;
  Checksum checksum_;
};

/// Calls `use(section)` for each section of each layer, in the file's order.
template <class Use>
void for_saved_sections(List<CacheRef> layers, Index sequence, Use use) {
  for (const CacheRef& layer : layers) {
    const CacheView view = layer.view();
    for_sections(view, sequence, find_sequence(view, sequence).extent, use);
  }
}

inline void save_layers(const std::string& path, List<CacheRef> layers, Index sequence,
                        const SaveOptions& options) {
  check_range("the number of layers", std::ssize(layers), 1);
  check_range("the length of options.model", std::ssize(options.model), 0, longest_model_name);
  Buffer<LayerRecord> records;
  records.reset(std::ssize(layers));
  for (const CacheRef& layer : layers) {
    const CacheView view = layer.view();
    check_view(view);
    records.add(LayerRecord::of(view, find_sequence(view, sequence).extent));
  }
  Preamble preamble{{},
                    prompt_version,
                    std::ssize(layers),
                    std::ssize(options.model),
                    std::ssize(options.tokens)};
  std::memcpy(preamble.magic, prompt_magic, sizeof preamble.magic);
  Buffer<std::byte> chunk;
  for_saved_sections(layers, sequence,
                     [&](const Section& section) { chunk.reset(section.chunk_bytes()); });

  Saver saver(path, std::move(chunk));
  saver.write(bytes_of(preamble));
  saver.end_part();
  saver.write(std::as_bytes(records.span()));
  saver.write(std::as_bytes(options.tokens));
  saver.write(std::as_bytes(std::span(options.model)));
  saver.end_part();
  for_saved_sections(layers, sequence, [&](const Section& section) { saver.write(section); });
  saver.end_part();
  saver.commit();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Saves `sequence` of every layer, as it is stored. The file appears whole or not at all: after a
/// FileError, a CapacityError for lack of memory, or a crash, an older one is as it was.
inline void save_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                        const SaveOptions& options = {}) {
  detail::allocating([&] { detail::save_layers(path, layers, sequence, options); });
}

}  // namespace kvattn::inline KVATTN_ABI
