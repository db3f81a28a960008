// Owns the sequences of a paged cache. Adding, finding and removing one take constant time.
#pragma once

#include <kvattn/view/named_sequences.hpp>

#include <new>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

class SequenceSet {
 public:
  SequenceSet() = default;
  SequenceSet(SequenceSet&& other) noexcept { swap(other); }
  SequenceSet& operator=(SequenceSet&& other) noexcept {
    SequenceSet(std::move(other)).swap(*this);
    return *this;
  }
  ~SequenceSet() {
    delete[] sequences_;
    delete[] buckets_;
  }

  /// Valid until a sequence is added or removed.
  NamedSequences view() const { return {{sequences_, size_}, {buckets_, 2 * room_}}; }

  /// Its id must be new. Throws CapacityError if the system refuses the memory.
  void add(NamedSequence&& sequence) {
    const std::size_t larger = room_ == 0 ? least_room : 2 * room_;
    if (size_ == room_ && !resize(larger)) {
      refuse_memory(static_cast<Index>(larger * sizeof(NamedSequence)));
    }
    put(std::move(sequence));
  }

  /// The id must be live. The last sequence takes its place.
  void remove(Index id) {
    NamedSequence& place = view().find(id);
    clear_bucket(view().bucket_of(id));
    NamedSequence& last = sequences_[--size_];
    if (&place != &last) {
      buckets_[view().bucket_of(last.id)] = &place;
      place = std::move(last);
    }
    last = {};
    if (room_ > least_room && size_ < room_ / 8) resize(room_ / 2);  // which may as well fail
  }

 private:
  static constexpr std::size_t least_room = 16;

  void swap(SequenceSet& other) noexcept {
    std::swap(sequences_, other.sequences_);
    std::swap(buckets_, other.buckets_);
    std::swap(size_, other.size_);
    std::swap(room_, other.room_);
  }

  void put(NamedSequence&& sequence) {
    buckets_[view().bucket_of(sequence.id)] = &sequences_[size_];
    sequences_[size_++] = std::move(sequence);
  }

  /// Returns false, having changed nothing, if there is no memory.
  [[gnu::cold, gnu::noinline]] bool resize(std::size_t room) {
    SequenceSet other;
    other.sequences_ = new (std::nothrow) NamedSequence[room];
    other.buckets_ = new (std::nothrow) NamedSequence*[2 * room]();
    if (other.sequences_ == nullptr || other.buckets_ == nullptr) return false;
    other.room_ = room;
    for (std::size_t i = 0; i < size_; ++i) other.put(std::move(sequences_[i]));
    swap(other);
    return true;
  }

  /// A search stops at an empty bucket, so the entries after this one are entered anew.
  void clear_bucket(std::size_t bucket) {
    const NamedSequences all = view();
    buckets_[bucket] = nullptr;
    for (bucket = all.after(bucket); buckets_[bucket] != nullptr; bucket = all.after(bucket)) {
      NamedSequence* const entry = std::exchange(buckets_[bucket], nullptr);
      buckets_[all.bucket_of(entry->id)] = entry;
    }
  }

  NamedSequence* sequences_ = nullptr;
  NamedSequence** buckets_ = nullptr;
  std::size_t size_ = 0;
  std::size_t room_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
