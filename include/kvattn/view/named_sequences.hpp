// The sequences of a paged cache, and how one is found by its id.
#pragma once

#include <kvattn/view/sequence.hpp>

#include <atomic>

namespace kvattn::detail::inline KVATTN_ABI {

/// How far a sequence in a sliding window may go back. pages/expiry.hpp keeps it.
struct Rollback {
  Index shortest = 0;  // the least length that the cache has promised
  Range step = {};     // the positions of the step that `chunk_size` is cutting into rounds

  /// Where `chunk_size` has said that the next append's step ends. Readers call that at once.
  struct Announced {
    mutable std::atomic<Index> end = 0;

    Announced() = default;
    Announced(const Announced& other) noexcept : end(other.end.load()) {}
    Announced& operator=(const Announced& other) noexcept {  // NOLINT(cert-oop54-cpp): it is safe
      end = other.end.load();
      return *this;
    }
  } announced = {};
};

struct NamedSequence {
  Index id = 0;
  Extent extent;
  Buffer<Page> pages;
  std::byte* exact = nullptr;    // see `SequenceMap`
  mutable History history = {};  // like its tokens, it is written through a view
  Rollback rollback = {};

  // Only during a reorder: the sequence that this one is yet to copy, and how many are yet to copy
  // this one.
  NamedSequence* parent = nullptr;
  Index children = 0;

  Page& last_page() const { return pages[pages.size() - 1]; }

  /// Its map, in a pool of `pool_pages` pages.
  SequenceMap map(Index pool_pages, Index page_size) const {
    const Range freed = extent.freed_pages(page_size);
    return {id, extent, pool_pages * page_size, pages.data(), page_size, freed, exact, &history};
  }
};

/// Sequences in no order, and a hash table of them with linear probing. It owns neither.
template <class Sequence>
struct Named : std::span<const Sequence> {
  /// A power of two of them, at most half of which are not null.
  std::span<Sequence* const> buckets = {};

  /// Where the search for an id starts.
  std::size_t home_of(Index id) const {
    std::uint64_t hash = static_cast<std::uint64_t>(id) * 0x9e3779b97f4a7c15U;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15U;
    return static_cast<std::size_t>(hash >> 32) & (buckets.size() - 1);
  }
  std::size_t after(std::size_t bucket) const { return (bucket + 1) & (buckets.size() - 1); }

  /// The bucket that has the id, or else the empty one where it belongs. There must be buckets.
  std::size_t bucket_of(Index id) const {
    std::size_t bucket = home_of(id);
    while (buckets[bucket] != nullptr && buckets[bucket]->id != id) bucket = after(bucket);
    return bucket;
  }

  bool contains(Index id) const { return !buckets.empty() && buckets[bucket_of(id)] != nullptr; }

  Sequence& find(Index id) const {
    Sequence* const found = buckets.empty() ? nullptr : buckets[bucket_of(id)];
    if (found == nullptr) {
      fail({"sequence ", id, " is not live; make it with create or fork first"});
    }
    return *found;
  }
};

using NamedSequences = Named<NamedSequence>;

[[noreturn]] inline void refuse_live_id(Index id) {
  fail({"sequence ", id, " is live already; release it, or pick another id"});
}

}  // namespace kvattn::detail::inline KVATTN_ABI
