// Owns the sequences of a cache, by their ids. Adding, finding and removing take constant time.
#pragma once

#include <kvattn/core/unique.hpp>
#include <kvattn/view/named_sequences.hpp>

#include <new>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

template <class Sequence>
class SequenceSet {
 public:
  /// Valid until a sequence is added or removed.
  Named<Sequence> view() const {
    return {{own_.sequences, own_.size}, {own_.buckets, 2 * own_.room}};
  }

  /// Its id must be new. Throws CapacityError if the system refuses the memory.
  void add(Sequence&& sequence) {
    const std::size_t larger = own_.room == 0 ? least_room : 2 * own_.room;
    if (own_.size == own_.room && !resize(larger)) {
      refuse_memory(static_cast<Index>(larger * sizeof(Sequence)));
    }
    put(std::move(sequence));
  }

  /// The id must be live. The last sequence takes its place.
  void remove(Index id) {
    Sequence& place = view().find(id);
    clear_bucket(view().bucket_of(id));
    Sequence& last = own_.sequences[--own_.size];
    if (&place != &last) {
      own_.buckets[view().bucket_of(last.id)] = &place;
      place = std::move(last);
    }
    last = {};
    // Shrinking is optional, so a failure is ignored.
    if (own_.room > least_room && own_.size < own_.room / 8) resize(own_.room / 2);
  }

 private:
  static constexpr std::size_t least_room = 16;

  struct Arrays {
    Sequence* sequences = nullptr;
    Sequence** buckets = nullptr;  // twice `room` of them
    std::size_t size = 0;
    std::size_t room = 0;

    void release() const {
      delete[] sequences;
      delete[] buckets;
    }
  };

  void put(Sequence&& sequence) {
    own_.buckets[view().bucket_of(sequence.id)] = &own_.sequences[own_.size];
    own_.sequences[own_.size++] = std::move(sequence);
  }

  /// Returns false, having changed nothing, if there is no memory.
  KVATTN_COLD KVATTN_NOINLINE bool resize(std::size_t room) {
    Unique<Arrays> other(
        {new (std::nothrow) Sequence[room], new (std::nothrow) Sequence*[2 * room](), 0, room});
    if (other.sequences == nullptr || other.buckets == nullptr) return false;
    std::swap(own_, other);
    for (std::size_t i = 0; i < other.size; ++i) put(std::move(other.sequences[i]));
    return true;
  }

  /// Linear probing stops at an empty bucket, so the entries after this one are reinserted.
  void clear_bucket(std::size_t bucket) {
    const Named<Sequence> all = view();
    own_.buckets[bucket] = nullptr;
    for (bucket = all.after(bucket); all.buckets[bucket] != nullptr; bucket = all.after(bucket)) {
      Sequence* const entry = std::exchange(own_.buckets[bucket], nullptr);
      own_.buckets[all.bucket_of(entry->id)] = entry;
    }
  }

  Unique<Arrays> own_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
