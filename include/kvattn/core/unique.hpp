// Single ownership of a resource, without the compile time of <memory>.
#pragma once

#include <kvattn/core/compiler.hpp>

#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// Makes a plain struct move-only, and calls its `release()` on destruction. A default `Resource`
/// must own nothing; that is the state after a move.
template <class Resource>
struct Unique : Resource {
  Unique() = default;
  explicit Unique(const Resource& resource) : Resource(resource) {}
  Unique(Unique&& other) noexcept { std::swap<Resource>(*this, other); }
  Unique& operator=(Unique&& other) noexcept {
    Unique taken(std::move(other));
    std::swap<Resource>(*this, taken);
    return *this;
  }
  ~Unique() { this->release(); }
};

template <class T>
struct HeapObject {
  T* object = nullptr;

  void release() const { delete object; }
};

/// Owns an object that came from `new`.
template <class T>
using Boxed = Unique<HeapObject<T>>;

}  // namespace kvattn::detail::inline KVATTN_ABI
