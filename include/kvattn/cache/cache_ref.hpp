// A reference to either kind of owning cache, and the only way to replace a sequence in one.
#pragma once

#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/cache/paged_cache.hpp>

#include <string>

namespace kvattn::inline KVATTN_ABI {

/// Refers to a dense or a paged cache, which must outlive it. It is read-only if the cache is
/// const.
class CacheRef {
 public:
  CacheRef(AnyDenseCache& cache) : dense_(&cache), writable_(true) {}
  CacheRef(AnyPagedCache& cache) : paged_(&cache), writable_(true) {}
  CacheRef(const AnyDenseCache& cache) : dense_(&cache) {}
  CacheRef(const AnyPagedCache& cache) : paged_(&cache) {}
  CacheRef(const AnyDenseCache&&) = delete;
  CacheRef(const AnyPagedCache&&) = delete;

  CacheView view() const { return dense_ != nullptr ? dense_->view() : paged_->view(); }

 private:
  friend detail::Replacement;

  const AnyDenseCache* dense_ = nullptr;
  const AnyPagedCache* paged_ = nullptr;
  bool writable_ = false;
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

/// Replaces the tokens of a sequence in three steps: `shortage`, `prepare` and `apply`. Many
/// layers can thus change together or not at all.
class Replacement {
 public:
  /// `offered` must meet the cache's retention. A sliding-window cache takes only what it needs, or
  /// what `keeping` says if it has the room. If the tokens come from a `source` sequence of the
  /// same cache, that one stays as it is.
  Replacement(const CacheRef& cache, Index sequence, const Extent& offered,
              Keeping keeping = Keeping::spare, std::optional<Index> source = {})
      : dense_(const_cast<AnyDenseCache*>(cache.dense_)),
        paged_(const_cast<AnyPagedCache*>(cache.paged_)),
        sequence_(sequence),
        spared_{sequence, source.value_or(sequence)},
        extent_(offered) {
    if (paged_ == nullptr) return;
    // Not by pages, because the source may have freed smaller ones.
    const Index multiple = paged_->freed_multiple();
    const Expiry& expiry = paged_->table_.expiry();
    extent_ = expiry.at_rest(offered, multiple, keeping);
    if (pages_to_take() > paged_->free_pages()) {
      extent_ = expiry.at_rest(offered, multiple, Keeping::promised);
    }
  }

  /// Throws unless the cache can be written, and has the sequence.
  static CacheView view_for_writing(const CacheRef& cache, Index sequence) {
    const CacheView view = cache.view();
    check_view(view);
    find_sequence(view, sequence);
    if (!cache.writable_) fail({"the cache to write to is const; refer to one that is not"});
    return view;
  }

  const Extent& extent() const { return extent_; }

  /// Describes why the new tokens do not fit, or returns "" if they do.
  std::string shortage() const {
    if (dense_ != nullptr) {
      if (extent_.length <= dense_->capacity()) return "";
      return join({extent_.length, " tokens do not fit in a capacity of ", dense_->capacity()});
    }
    if (paged_->table_.needs().can_take(pages_to_take(), spared_)) return "";
    const Index needed = extent_.held_pages(paged_->page_size());
    const Index available =
        paged_->table_.needs().available(spared_) + paged_->pages_held(sequence_);
    return join({extent_.length, " tokens need ", needed, " pages, and ", available, " of ",
                 paged_->pages(), " are available"});
  }

  /// Allocates what `apply` needs. This is the last step that can fail.
  void prepare() const {
    if (dense_ != nullptr) {
      const Extent stored = extent_.stored(dense_->freed_multiple());
      for (const Range held : stored.held()) dense_->claim_memory({sequence_, held});
      return;
    }
    paged_->claim_upcoming([&] { return pages_to_take(); });
    paged_->table_.prepare_to_replace(sequence_, extent_);
  }

  /// Gives the sequence its new extent and `history`. The caller must then write every token that
  /// it holds.
  void apply(const History& history) const { set(extent_, history); }

  /// Empties the sequence. Call it if writing the tokens failed after `apply`.
  void abandon() const { set({}, {}); }

 private:
  Index pages_to_take() const {
    return extent_.held_pages(paged_->page_size()) - paged_->pages_held(sequence_);
  }

  void set(const Extent& extent, const History& history) const {
    if (dense_ != nullptr) {
      dense_->set_extent(sequence_, extent);
      dense_->histories_[sequence_] = history;
      for (const Range held : extent.held()) dense_->expect_tokens(dense_->view(), sequence_, held);
    } else {
      paged_->table_.replace(sequence_, extent, history, spared_);
      for (const Range held : extent.held()) paged_->expect_tokens(paged_->view(), sequence_, held);
    }
  }

  AnyDenseCache* dense_;
  AnyPagedCache* paged_;
  Index sequence_;
  Index spared_[2];
  Extent extent_;
};

inline std::string describe_shape(Index heads, Index key_dim, Index value_dim) {
  if (value_dim == 0) return join({heads, " heads with keys of ", key_dim, " and no values"});
  return join({heads, " heads with keys of ", key_dim, " and values of ", value_dim});
}

/// The message for an extent that lacks tokens which the retention requires.
inline std::string describe_lack(const Extent& extent, const Retention& retention) {
  return join({"tokens ", extent.freed.first, " to ", extent.freed.end - 1, " of ", extent.length,
               " were freed, and the cache needs the last ", retention.window, " and the first ",
               retention.keep_first});
}

}  // namespace kvattn::detail::inline KVATTN_ABI
