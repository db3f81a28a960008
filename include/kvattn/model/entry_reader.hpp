// Views of one entry, outside a step.
#pragma once

#include <kvattn/model/model_memory.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A table for `ModelMemory::view` that has one sequence. It refers to that.
class LoneSequence {
 public:
  explicit LoneSequence(NamedSequence& sequence) {
    buckets_[NamedSequences{{}, buckets_}.bucket_of(sequence.id)] = &sequence;
  }

  std::span<NamedSequence* const> buckets() const { return buckets_; }

 private:
  NamedSequence* buckets_[2] = {};
};

/// Views an entry's layers for reading, one at a time. A tail that needs mending is mended apart.
class EntryReader {
 public:
  /// It allocates all that it will need.
  EntryReader(const ModelMemory& memory, const Entry& entry, Index id)
      : memory_(memory), entry_(entry), copy_{id, {}, {}}, table_(copy_) {
    for (Index k = 0; k < memory.count_kinds(); ++k) {
      copy_.pages.reserve(entry.kind(k).pages.size());
      if (!entry.kind(k).needs_mending()) continue;
      for (const Index each : memory.kind(k).layers.span()) {
        mended_.reserve(exact_bytes(memory.view(each, {})));
      }
    }
  }
  EntryReader(const EntryReader&) = delete;
  EntryReader& operator=(const EntryReader&) = delete;

  /// Valid until the next call.
  CacheView view(Index layer) {
    const KindTokens& tokens = entry_.kind(memory_.layer(layer).kind);
    CacheView view = memory_.view(layer, table_.buckets());
    PageLists::assign(copy_, tokens);
    copy_.exact = tokens.exact;
    if (tokens.needs_mending()) {
      view.owner.exact_offset = 0;
      copy_.exact = mended_.data();
      copy_.history = memory_.copy_tail(layer, tokens, copy_.exact);
    }
    copy_.history.first_cut = largest_size;  // an entry's ids are cut with it
    return view;
  }

 private:
  const ModelMemory& memory_;
  const Entry& entry_;
  NamedSequence copy_;
  LoneSequence table_;
  Buffer<std::byte> mended_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
