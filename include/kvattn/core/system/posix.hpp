// Memory and threads on Linux, macOS and other POSIX systems. system.hpp describes the names.
#pragma once

#include <kvattn/core/index.hpp>
#include <kvattn/core/system/huge_page_size.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

namespace kvattn::detail::inline KVATTN_ABI::os {

inline constexpr bool claims_on_touch = true;

inline Index page_size() { return sysconf(_SC_PAGESIZE); }

inline std::byte* map_zeros(void* at, std::size_t bytes, int flags) {
  void* const start = mmap(at, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): its macro
  return start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start);
}

inline std::byte* reserve(std::size_t bytes) { return map_zeros(nullptr, bytes, 0); }
inline bool claim(std::byte*, std::size_t) { return true; }
inline void release(std::byte* start, std::size_t bytes) { munmap(start, bytes); }

inline void discard(std::byte* first, std::size_t bytes) {
#ifdef __linux__
  madvise(first, bytes, MADV_DONTNEED);
#else
  map_zeros(first, bytes, MAP_FIXED);  // elsewhere that advice frees nothing
#endif
}

// Failures are ignored, because small pages work too.
#ifdef MADV_HUGEPAGE
inline constexpr bool has_huge_pages = true;

inline Index huge_page_size() {
  static const Index size = read_huge_page_size("/sys/kernel/mm/transparent_hugepage");
  return size;
}
inline void advise_huge(std::byte* first, std::size_t bytes, bool wanted) {
  madvise(first, bytes, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}
inline void collapse_to_huge(std::byte* first, std::size_t bytes) {
  constexpr int collapse = 25;  // MADV_COLLAPSE, which older headers lack
  madvise(first, bytes, collapse);
}
#else
inline constexpr bool has_huge_pages = false;

inline Index huge_page_size() { return 0; }
inline void advise_huge(std::byte*, std::size_t, bool) {}
inline void collapse_to_huge(std::byte*, std::size_t) {}
#endif

template <void (*Free)(void*)>
class ThreadPointer {
 public:
  static void* get() { return own().pointer; }

  static bool set(void* pointer) {
    own().pointer = pointer;
    if (own().state != State::watched) watch();
    return true;
  }

 private:
  enum class State { fresh, watched, ended };

  /// It has no destructor, so that those of globals and of other thread_locals can still use it.
  struct Own {
    void* pointer = nullptr;
    State state = State::fresh;
  };

  static Own& own() {
    thread_local Own value;
    return value;
  }

  static void end() {
    Free(own().pointer);
    own() = {nullptr, State::ended};
  }

  /// Has the pointer freed when the thread ends, or at once if that time has passed.
  KVATTN_COLD KVATTN_NOINLINE static void watch() {
    if (own().state == State::ended) return end();
    struct Watcher {
      ~Watcher() { end(); }
    };
    thread_local const Watcher watcher;
    own().state = State::watched;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI::os
