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
inline void save_layers(const std::string& path, List<CacheRef> layers, Index sequence,
                        const SaveOptions& options) {
  check_range("the number of layers", std::ssize(layers), 1);
  check_range("the length of options.model", std::ssize(options.model), 0, longest_model_name);
  Buffer<LayerRecord> records;
  Buffer<History> histories;
  Buffer<std::byte> buffer;  // has room for a chunk of any section
  records.reset(std::ssize(layers));
  histories.reset(std::ssize(layers));
  for (const CacheRef& layer : layers) {
    const CacheView view = layer.view();
    check_view(view);
    const SequenceMap map = find_sequence(view, sequence);
    records.add(LayerRecord::of(view, map.extent));
    const History& history = histories.add(history_to_save(view, map, std::ssize(options.tokens)));
    for_sections(view, sequence, {map.extent, history},
                 [&](const Section& each) { buffer.reset(each.chunk_bytes()); });
  }
  Preamble preamble{
      {}, prompt_version, records.size(), std::ssize(options.model), std::ssize(options.tokens)};
  std::memcpy(preamble.magic, prompt_magic, sizeof preamble.magic);

  AtomicFile file(path);
  Checksum checksum;
  const auto write = [&](std::span<const std::byte> bytes) {
    checksum.add(bytes);
    file.write(bytes);
  };
  const auto end_part = [&] { file.write(bytes_of(std::exchange(checksum, {}).value())); };
  write(bytes_of(preamble));
  end_part();
  write(std::as_bytes(records.span()));
  write(std::as_bytes(histories.span()));
  write(bytes_of(options.fingerprint));
  write(std::as_bytes(options.tokens));
  write(std::as_bytes(std::span(options.model)));
  end_part();
  for (Index i = 0; i < records.size(); ++i) {
    const CacheView view = layers[to_size(i)].view();
    for_sections(view, sequence, {records[i].extent, histories[i]}, [&](const Section& section) {
      section.for_chunks({0, section.bytes()}, buffer, [&](Index at, std::span<std::byte> chunk) {
        section.save(at, chunk);
        write(chunk);
        return true;
      });
    });
  }
  end_part();
  file.publish();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Saves `sequence` of every layer, with its stored bits unchanged. The file appears whole or not
/// at all: after a FileError, a CapacityError for lack of memory, or a crash, an older file at the
/// path is intact.
inline void save_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                        const SaveOptions& options = {}) {
  detail::allocating([&] { detail::save_layers(path, layers, sequence, options); });
}

}  // namespace kvattn::inline KVATTN_ABI
