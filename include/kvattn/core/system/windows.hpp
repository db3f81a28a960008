// Memory and threads on Windows. system.hpp describes the names.
#pragma once

#include <kvattn/core/index.hpp>
#include <kvattn/core/system/win32.hpp>

namespace kvattn::detail::inline KVATTN_ABI::os {

inline constexpr bool claims_on_touch = false;
inline constexpr bool has_huge_pages = false;  // they take a privilege, and cannot come later

inline Index page_size() { return 4096; }  // on x86 and on Arm
inline Index huge_page_size() { return 0; }

inline std::byte* reserve(std::size_t bytes) {
  return static_cast<std::byte*>(
      win32::virtual_alloc(nullptr, bytes, win32::mem_reserve, win32::page_readwrite));
}
inline bool claim(std::byte* first, std::size_t bytes) {
  return win32::virtual_alloc(first, bytes, win32::mem_commit, win32::page_readwrite) != nullptr;
}
inline void discard(std::byte* first, std::size_t bytes) {
  win32::virtual_free(first, bytes, win32::mem_decommit);
}
inline void release(std::byte* start, std::size_t) {
  win32::virtual_free(start, 0, win32::mem_release);
}

inline void advise_huge(std::byte*, std::size_t, bool) {}
inline void collapse_to_huge(std::byte*, std::size_t) {}

/// It uses the system's own storage, as g++'s runtime frees a thread's thread_locals before it runs
/// their destructors.
template <void (*Free)(void*)>
class ThreadPointer {
 public:
  static void* get() { return win32::fls_get_value(index()); }
  static bool set(void* pointer) { return win32::fls_set_value(index(), pointer) != 0; }

 private:
  /// If the system has no index left, every `set` fails.
  static win32::Dword index() {
    static const win32::Dword own = win32::fls_alloc(Free);
    static_cast<void>(is_pinned);  // a template has it only if it is used
    return own;
  }

  static bool pin() {
    win32::Handle module = nullptr;
    return win32::get_module_handle(win32::pin_module | win32::module_from_address,
                                    reinterpret_cast<const void*>(Free), &module) != 0;
  }

  /// A thread may end after a DLL was freed, so the one that has `Free` stays loaded. That is asked
  /// for as it loads, since its first use of the library may come while it is being freed.
  static inline const bool is_pinned = pin();
};

}  // namespace kvattn::detail::inline KVATTN_ABI::os
