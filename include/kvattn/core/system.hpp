// What the library needs of the operating system: memory, a pointer for each thread, and files.
//
// The rest of the library includes this header alone. Each system's files in system/ define all of
// these names in `detail::os`:
//
//   claims_on_touch            whether reserved memory may be written without `claim`
//   has_huge_pages             whether the two calls for them do anything
//   page_size()
//   huge_page_size()           0 if the system has no huge pages, or is set never to use them
//   reserve(bytes)             page-aligned addresses for zeros, or null
//   claim(first, bytes)        lets the pages of a range be used; false if memory has run out
//   discard(first, bytes)      gives whole pages back, which then need `claim` again
//   release(start, bytes)      undoes `reserve`
//   advise_huge(first, bytes, wanted), collapse_to_huge(first, bytes)
//
//   ThreadPointer<Free>        `get()` and `set(pointer)` for each thread, whose end frees it.
//                              Only a thread's first `set` can fail, and return false.
//
// Paths are UTF-8 on Windows, and any bytes elsewhere. The calls of `File` and `Draft` fail by
// returning false or -1, and `last_error()` then has the cause. So they free no memory after a
// failure, which could change it.
//
//   read_status(path, status)
//   File    open(path), read_status(status)
//           read(offset, bytes), scatter(offset, targets)   the count read, which may be too few
//   Draft   A temporary file that replaces another, and grants no more access than that did.
//           create(path, scratch)   makes it, and is the only call that allocates. It first
//                                   removes the folder's drafts whose writers have died
//           write(bytes)            the count written, which may be too few
//           publish()               flushes it to the disk, and renames it onto the path
//           discard()               removes it, unless it was published
#pragma once

#ifdef _WIN32
#include <kvattn/core/system/windows.hpp>
#include <kvattn/core/system/windows_files.hpp>
#else
#include <kvattn/core/system/posix.hpp>
#include <kvattn/core/system/posix_files.hpp>
#endif
