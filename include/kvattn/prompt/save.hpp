// Saves a sequence's layers as a prompt file.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/options.hpp>
#include <kvattn/prompt/records.hpp>
#include <kvattn/prompt/section.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What only a `ModelCache` has of a sequence. An empty one has the sizes of its states, and no
/// bytes.
struct SavedExtras {
  Index length = 0;
  std::span<const Index> state_sizes = {};
  States states = {};
  std::span<const TokenMark> marks = {};

  bool empty() const { return state_sizes.empty() && marks.empty(); }
};

/// Writes the parts of a file, each followed by its checksum. `view_of(i)` gives each of so many
/// `layers`, and need stay valid only until its next call. It allocates nothing once the file
/// exists, so that a program without exceptions, which would abort then, leaves no file behind.
template <class ViewOf>
void save_layers(const std::string& path, Index layers, ViewOf view_of, Index sequence,
                 const SaveOptions& options, const SavedExtras& extras = {}) {
  check_range("the length of options.model", std::ssize(options.model), 0, longest_model_name);
  Buffer<LayerRecord> records;
  Buffer<History> histories;
  Buffer<std::byte> buffer;  // has room for a chunk of any section
  records.reset(layers);
  histories.reset(layers);
  for (Index i = 0; i < layers; ++i) {
    const CacheView view = view_of(i);
    check_view(view);
    const SequenceMap map = find_sequence(view, sequence);
    records.add(LayerRecord::of(view, map.extent));
    const History& history = histories.add(history_to_save(view, map, std::ssize(options.tokens)));
    for_sections(view, sequence, {map.extent, history},
                 [&](const Section& each) { buffer.reset(each.chunk_bytes()); });
  }
  const Index version = extras.empty() ? prompt_version : prompt_version_with_extras;
  Preamble preamble{{}, version, layers, std::ssize(options.model), std::ssize(options.tokens)};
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
  for (Index i = 0; i < layers; ++i) {
    const CacheView view = view_of(i);
    for_sections(view, sequence, {records[i].extent, histories[i]}, [&](const Section& section) {
      section.for_chunks({0, section.bytes()}, buffer, [&](Index at, std::span<std::byte> chunk) {
        section.save(at, chunk);
        write(chunk);
        return true;
      });
    });
  }
  end_part();
  if (!extras.empty()) {
    write(bytes_of(
        ExtrasRecord{extras.length, std::ssize(extras.state_sizes), std::ssize(extras.marks)}));
    write(std::as_bytes(extras.state_sizes));
    write(std::as_bytes(extras.marks));
    for (const std::span<std::byte> state : extras.states) write(state);
    end_part();
  }
  file.publish();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Saves `sequence` of every layer, with its stored bits unchanged. The file appears whole or not
/// at all: after a FileError, a CapacityError for lack of memory, or a crash, an older file at the
/// path is intact. Symbolic links are followed. A save that is killed leaves a `.kvattn-*.tmp`
/// behind. The next save to that folder removes it, but spares those of saves that are under way;
/// on Linux and macOS that needs a file system on which `flock` works.
///
/// On Windows, a file keeps the access list of the one that it replaces. On Linux and macOS, a new
/// file gets its permissions from the umask or the folder's default ACL. One that replaces another
/// keeps its owner, group, rwx bits and, on Linux, POSIX ACL, and inherits nothing from the folder.
/// Where the system refuses one of those, the save succeeds, and only the saving user can gain a
/// permission, in the temporary file too:
///
/// - Without the owner, the file is the saving user's. Its group and "others" lose any permission
///   that the old owner lacked.
/// - Without the group, it gets that of any new file in the folder. That group and "others" get
///   only the permissions that both had, so 0640 becomes 0600, and 0664 becomes 0644. The group
///   also loses any permission that a group entry of the ACL lacks.
/// - Without the mode or the ACL, only its owner has access.
///
/// NFSv4 and macOS ACLs, and security labels, are those of a new file.
inline void save_prompt(const std::string& path, detail::List<CacheRef> layers, Index sequence,
                        const SaveOptions& options = {}) {
  detail::check_range("the number of layers", std::ssize(layers), 1);
  const auto view_of = [&](Index i) { return layers[detail::to_size(i)].view(); };
  detail::allocating(
      [&] { detail::save_layers(path, std::ssize(layers), view_of, sequence, options); });
}

}  // namespace kvattn::inline KVATTN_ABI
