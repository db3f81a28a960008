// Caches that Python's threads can share.
#pragma once

#include <mutex>
#include <shared_mutex>
#include <vector>

#include "tensor.hpp"
#include "threads.hpp"

namespace kvattn::python {

/// Readers share it, and cannot starve a writer.
class FairLock {
 public:
  void lock(Access access) {
    const std::scoped_lock turn(turnstile_);
    access == Access::write ? mutex_.lock() : mutex_.lock_shared();
  }
  void unlock(Access access) { access == Access::write ? mutex_.unlock() : mutex_.unlock_shared(); }

 private:
  std::shared_mutex mutex_;
  std::mutex turnstile_;  // a writer holds it while it waits
};

/// What `Locks` can hold.
class Lockable {
  friend class Locks;

  FairLock lock_;
};

/// The base of dense and paged caches. Use `Locks` for anything but its `shape` and `config`.
class SharedCache : public Lockable {
 public:
  SharedCache(const SharedCache&) = delete;
  SharedCache& operator=(const SharedCache&) = delete;
  virtual ~SharedCache() = default;

  virtual CacheRef ref() = 0;
  /// `append_and_attend`, for either kind of cache.
  virtual void step(std::span<const Request> batch, const NewTokens& tokens,
                    const ConstRows& queries, const Rows& outputs, const Options& options,
                    const Threads& threads) = 0;

  const Shape shape;
  const CacheConfig config;  // with every choice spelled out

 protected:
  SharedCache(const Shape& layer, const CacheConfig& chosen) : shape(layer), config(chosen) {}
};

template <class Cache>
struct Shared final : SharedCache {
  Cache cache;

  Shared(Cache&& made, const CacheConfig& chosen)
      : SharedCache(made.shape(), chosen), cache(std::move(made)) {}

  CacheRef ref() override { return cache; }
  void step(std::span<const Request> batch, const NewTokens& tokens, const ConstRows& queries,
            const Rows& outputs, const Options& options, const Threads& threads) override {
    append_and_attend(cache, batch, tokens.key_rows, tokens.value_rows, queries, outputs, options,
                      threads);
  }
};

using Dense = Shared<AnyDenseCache>;
using Paged = Shared<AnyPagedCache>;

/// What a layer of a model stores. A reader has its owner's `shape`, and a layer with a state has
/// no heads.
struct LayerShape {
  Shape shape = {};
  Index index_dim = 0;  // if it has index keys
  Index pool = 1;
};

/// Use `Locks` for its `cache`.
struct SharedModel : Lockable {
  ModelCache cache;
  const std::vector<LayerShape> shapes;

  SharedModel(ModelCache&& made, std::vector<LayerShape> by_layer)
      : cache(std::move(made)), shapes(std::move(by_layer)) {}

  const Shape& shape(Index layer) const {
    const Shape& own = find(layer).shape;
    if (own.heads == 0) refuse("layer ", layer, " has no keys; it has a state");
    return own;
  }

  const LayerShape& indexed(Index layer) const {
    const LayerShape& own = find(layer);
    if (own.index_dim == 0) {
      refuse("layer ", layer, " has no index keys; give it some with with_index");
    }
    return own;
  }

 private:
  const LayerShape& find(Index layer) const {
    if (layer < 0 || layer >= std::ssize(shapes)) {
      refuse("layer is ", layer, "; it must be from 0 to ", shapes.size() - 1);
    }
    return shapes[static_cast<std::size_t>(layer)];
  }
};

/// Releases the GIL, and then locks some caches. Nobody waits for the GIL while holding a cache,
/// and caches are locked in the order of their addresses, so there is no deadlock. A fork waits
/// until no other thread has a `Locks`, so a call that uses no cache makes one with a null cache.
class Locks {
 public:
  struct Use {
    Lockable* cache;
    Access access;
  };

  /// A cache may be named several times. Null ones are left out.
  explicit Locks(std::vector<Use> uses);
  Locks(Lockable* cache, Access access) : Locks(std::vector<Use>{{cache, access}}) {}
  Locks(const Locks&) = delete;
  Locks& operator=(const Locks&) = delete;
  ~Locks();

 private:
  WithoutGil released_;
  std::vector<Use> held_;
};

}  // namespace kvattn::python
