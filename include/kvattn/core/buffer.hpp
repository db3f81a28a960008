// A growable array of trivially destructible values, which keeps its memory when it is emptied.
//
// It replaces std::vector, which is slow to compile, and whose helper functions have the same
// symbol names under any compiler flags (abi.hpp says why that matters).
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/unique.hpp>

#include <cstring>
#include <new>
#include <span>
#include <type_traits>

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
class Buffer {
 public:
  static_assert(std::is_trivially_destructible_v<T>);

  /// Makes room for `most` values in all. Throws CapacityError if the system refuses.
  void reserve(Index most) {
    if (most > array_.room) grow(greater(most, 2 * array_.room));
  }

  /// The same, but it returns false if the system refuses.
  bool try_reserve(Index most) {
    return most <= array_.room || move_to(greater(most, 2 * array_.room));
  }

  /// Empties the buffer, and makes room for `most` values.
  void reset(Index most) {
    array_.size = 0;
    reserve(most);
  }

  /// Replaces the contents with `count` zeros.
  void zero(Index count) {
    reset(count);
    while (size() < count) new (data() + array_.size++) T{};
  }

  void assign(std::span<const T> values) {
    reset(std::ssize(values));
    if (!values.empty()) std::memcpy(data(), values.data(), values.size_bytes());
    array_.size = std::ssize(values);
  }

  /// Appends a value. The room for it must have been reserved.
  T& add(const T& value) {
    KVATTN_ASSERT(array_.size < array_.room);
    return *new (array_.data + array_.size++) T(value);  // NOLINT(*PlacementNew): it has room
  }

  /// The same for the value that `make()` returns, which is then not copied.
  template <class Make>
  T& add_made(Make make) {
    KVATTN_ASSERT(array_.size < array_.room);
    T* const value = new (array_.data + array_.size) T(make());
    ++array_.size;
    return *value;
  }

  /// Removes and returns the last value, which must exist.
  T pop() {
    KVATTN_ASSERT(array_.size > 0);
    return array_.data[--array_.size];
  }

  void erase(Range range) {
    if (range.empty()) return;
    KVATTN_ASSERT(range.first >= 0 && range.end <= size());
    std::memmove(data() + range.first, data() + range.end,
                 to_size((size() - range.end) * value_bytes));
    array_.size -= range.size();
  }

  /// Puts a value before the one at `place`. The room for it must have been reserved.
  void insert(Index place, const T& value) {
    add(value);
    std::memmove(data() + place + 1, data() + place, to_size((size() - 1 - place) * value_bytes));
    array_.data[place] = value;
  }

  /// Gives most of its room back if little is in use, unless the system has none to move to.
  void shrink() {
    if (size() < array_.room / 4) move_to(2 * size());
  }

  Index size() const { return array_.size; }
  T* data() const { return array_.data; }
  /// All of the room may be used, as scratch.
  T& operator[](Index i) const {
    KVATTN_ASSERT(i >= 0 && i < array_.room);
    return array_.data[i];
  }
  std::span<const T> span() const { return {array_.data, to_size(array_.size)}; }

 private:
  static constexpr Index value_bytes = sizeof(T);  // NOLINT(bugprone-sizeof-expression): any T
  static constexpr std::align_val_t alignment{cache_line};

  struct Array {
    T* data = nullptr;
    Index size = 0;
    Index room = 0;

    void release() const {
      if (data != nullptr) ::operator delete(data, alignment);
    }
  };

  KVATTN_COLD KVATTN_NOINLINE void grow(Index room) {
    const auto bytes = static_cast<Index>(addressable(checked_product(room, value_bytes)));
    if (!move_to(room)) refuse_memory(bytes);
  }

  bool move_to(Index room) {
    void* const other = ::operator new(to_size(room * value_bytes), alignment, std::nothrow);
    if (other == nullptr) return false;
    if (size() > 0) std::memcpy(other, data(), to_size(size() * value_bytes));
    array_ = Unique<Array>({static_cast<T*>(other), size(), room});
    return true;
  }

  Unique<Array> array_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
