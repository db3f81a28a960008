// A list of plain values that keeps its memory.
//
// std::vector would do, but its helpers have the same names whatever the flags (abi.hpp says why
// that matters), and it is slow to compile.
#pragma once

#include <kvattn/core/error.hpp>

#include <cstddef>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
class Buffer {
 public:
  static_assert(std::is_trivially_destructible_v<T>);

  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~Buffer() {
    if (data_ != nullptr) ::operator delete(data_, alignment);
  }

  /// Makes room for `most` values in all. Throws CapacityError if the system refuses.
  void reserve(Index most) {
    if (most > room_) grow(greater(most, 2 * room_));
  }

  /// The same, and empties it.
  void reset(Index most) {
    size_ = 0;
    reserve(most);
  }

  /// The same, and then fills it with zeros.
  void zero(Index count) {
    reset(count);
    for (; size_ < count; ++size_) new (data_ + size_) T{};
  }

  /// There must be room.
  void add(const T& value) { new (data_ + size_++) T(value); }

  void erase(Range range) {
    if (range.empty()) return;
    std::memmove(data_ + range.first, data_ + range.end, to_size(size_ - range.end) * sizeof(T));
    size_ -= range.size();
  }

  Index size() const { return size_; }
  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }
  std::span<const T> span() const { return {data_, to_size(size_)}; }

 private:
  static constexpr std::align_val_t alignment{cache_line};

  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(room_, other.room_);
  }

  [[gnu::cold, gnu::noinline]] void grow(Index room) {
    const Index bytes = checked_product(room, sizeof(T));
    Buffer larger;
    larger.data_ = static_cast<T*>(::operator new(addressable(bytes), alignment, std::nothrow));
    if (larger.data_ == nullptr) refuse_memory(bytes);
    if (size_ > 0) std::memcpy(static_cast<void*>(larger.data_), data_, to_size(size_) * sizeof(T));
    larger.size_ = size_;
    larger.room_ = room;
    swap(larger);
  }

  T* data_ = nullptr;
  Index size_ = 0;
  Index room_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
