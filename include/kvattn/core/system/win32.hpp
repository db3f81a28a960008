// The functions of Windows that the library calls, without <windows.h> and its macros.
//
// Each has a name of its own, tied to the system's symbol, so that it agrees with <windows.h> on
// nothing but the binary interface, and a program may include that header too.
#pragma once

#include <kvattn/core/compiler.hpp>

#include <cstddef>
#include <cstdint>

#ifndef _WIN64
#error "on Windows, kvattn needs a 64-bit target"
#endif

namespace kvattn::detail::win32 {

using Flag = std::int32_t;  // BOOL
using Dword = std::uint32_t;
using Handle = void*;

// Memory.
inline constexpr Dword mem_commit = 0x1000;
inline constexpr Dword mem_reserve = 0x2000;
inline constexpr Dword mem_decommit = 0x4000;
inline constexpr Dword mem_release = 0x8000;
inline constexpr Dword page_readwrite = 4;

void* virtual_alloc(void* at, std::size_t bytes, Dword kind, Dword access) asm("VirtualAlloc");
Flag virtual_free(void* at, std::size_t bytes, Dword kind) asm("VirtualFree");

// The CPU.
Flag has_processor_feature(Dword feature) asm("IsProcessorFeaturePresent");

// Threads and modules.
inline constexpr Dword pin_module = 1;
inline constexpr Dword module_from_address = 4;

Dword fls_alloc(void (*at_end)(void*)) asm("FlsAlloc");
void* fls_get_value(Dword index) asm("FlsGetValue");
Flag fls_set_value(Dword index, void* value) asm("FlsSetValue");
Flag get_module_handle(Dword flags, const void* address, Handle* module) asm("GetModuleHandleExW");
Dword get_process_id() asm("GetCurrentProcessId");

// Errors and text.
inline constexpr Dword error_invalid_function = 1;
inline constexpr Dword error_file_not_found = 2;
inline constexpr Dword error_handle_eof = 38;
inline constexpr Dword error_not_supported = 50;
inline constexpr Dword error_file_exists = 80;
inline constexpr Dword error_invalid_text = 1113;  // ERROR_NO_UNICODE_TRANSLATION
inline constexpr Dword system_message_on_one_line = 0x1000 | 0x200 | 0xff;
inline constexpr Dword utf8 = 65001;
inline constexpr Dword refuse_invalid_text = 8;

Dword get_last_error() asm("GetLastError");
Dword format_message(Dword flags, const void* source, Dword error, Dword language, wchar_t* to,
                     Dword room, void* arguments) asm("FormatMessageW");
int to_wide(Dword code_page, Dword flags, const char* from, int size, wchar_t* to,
            int room) asm("MultiByteToWideChar");
int from_wide(Dword code_page, Dword flags, const wchar_t* from, int size, char* to, int room,
              const char* substitute, Flag* substituted) asm("WideCharToMultiByte");

// Files.
inline constexpr Dword generic_read = 0x80000000;
inline constexpr Dword generic_write = 0x40000000;
inline constexpr Dword delete_access = 0x10000;
inline constexpr Dword share_read = 1;
inline constexpr Dword share_write = 2;
inline constexpr Dword share_delete = 4;
inline constexpr Dword create_new = 1;
inline constexpr Dword open_existing = 3;
inline constexpr Dword attribute_directory = 0x10;
inline constexpr Dword attribute_reparse_point = 0x400;
inline constexpr Dword invalid_attributes = ~Dword{0};
inline constexpr Dword may_be_directory = 0x02000000;  // FILE_FLAG_BACKUP_SEMANTICS
inline constexpr Dword delete_on_close = 0x04000000;
inline constexpr Dword file_type_disk = 1;
inline constexpr Dword move_replacing = 1;
inline constexpr Dword move_write_through = 8;
inline constexpr Dword dacl_information = 4;
inline constexpr std::size_t longest_path = 32768;

struct SecurityAttributes {
  Dword size = sizeof(SecurityAttributes);
  void* descriptor = nullptr;
  Flag inherits_handle = 0;
};

struct Overlapped {
  std::uintptr_t internal[2] = {};
  std::int64_t offset = 0;
  Handle event = nullptr;
};

struct FileInformation {
  Dword attributes;
  Dword created[2];
  Dword accessed[2];
  Dword written[2];
  Dword volume;
  Dword size_high;
  Dword size_low;
  Dword links;
  Dword index[2];
};

struct FoundFile {  // WIN32_FIND_DATAW
  Dword attributes;
  Dword times_sizes_and_tags[10];
  wchar_t name[260];
  wchar_t short_name[14];
};

Handle create_file(const wchar_t* path, Dword access, Dword sharing, SecurityAttributes* security,
                   Dword disposition, Dword flags, Handle like) asm("CreateFileW");
Flag close_handle(Handle file) asm("CloseHandle");
Flag read_file(Handle file, void* to, Dword bytes, Dword* done, Overlapped* at) asm("ReadFile");
Flag write_file(Handle file, const void* from, Dword bytes, Dword* done,
                Overlapped* at) asm("WriteFile");
Flag flush_file(Handle file) asm("FlushFileBuffers");
Dword get_file_type(Handle file) asm("GetFileType");
Flag get_file_information(Handle file, FileInformation* to) asm("GetFileInformationByHandle");
Dword get_final_path(Handle file, wchar_t* to, Dword room,
                     Dword flags) asm("GetFinalPathNameByHandleW");
Dword get_file_attributes(const wchar_t* path) asm("GetFileAttributesW");
Flag get_file_security(const wchar_t* path, Dword parts, void* to, Dword room,
                       Dword* needed) asm("GetFileSecurityW");
Flag move_file(const wchar_t* from, const wchar_t* to, Dword flags) asm("MoveFileExW");
Flag delete_file(const wchar_t* path) asm("DeleteFileW");
Handle find_first_file(const wchar_t* pattern, FoundFile* to) asm("FindFirstFileW");
Flag find_next_file(Handle search, FoundFile* to) asm("FindNextFileW");
Flag find_close(Handle search) asm("FindClose");

}  // namespace kvattn::detail::win32
