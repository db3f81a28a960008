#include <windows.h>
// <psapi.h> needs the types of <windows.h>.
#include <psapi.h>

#include <vector>

#include "loader.hpp"

namespace kvattn::ggml {
namespace {

void* export_of(HMODULE module, const char* name) {
  return module == nullptr ? nullptr : reinterpret_cast<void*>(GetProcAddress(module, name));
}

/// Null for an address in no module.
HMODULE module_at(const void* address, DWORD flags = 0) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, static_cast<LPCWSTR>(address),
                     &module);
  return module;
}

/// The modules that it imports from.
std::vector<HMODULE> needed_by(HMODULE module) {
  const auto* const base = reinterpret_cast<const char*>(module);
  const auto* const headers = reinterpret_cast<const IMAGE_NT_HEADERS*>(
      base + reinterpret_cast<const IMAGE_DOS_HEADER*>(base)->e_lfanew);
  const DWORD table =
      headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  std::vector<HMODULE> needed;
  for (const auto* entry = reinterpret_cast<const IMAGE_IMPORT_DESCRIPTOR*>(base + table);
       table != 0 && entry->Name != 0; ++entry) {
    needed.push_back(GetModuleHandleA(base + entry->Name));
  }
  return needed;
}

}  // namespace

Library::Library(void* handle) {
  if (handle != nullptr) handle_.reset(static_cast<HMODULE>(handle), FreeLibrary);
}

Library Library::load(const std::filesystem::path& path) {
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // no dialog for a file that does not load
  void* const module = LoadLibraryW(path.c_str());
  SetThreadErrorMode(mode, nullptr);
  return Library(module);
}

Library Library::holding(const void* address) {
  return address == nullptr ? Library() : Library(module_at(address));
}

Library Library::first_with(const char* name) {
  std::vector<HMODULE> modules(4096);
  DWORD bytes = 0;
  K32EnumProcessModules(GetCurrentProcess(), modules.data(),
                        static_cast<DWORD>(modules.size() * sizeof(void*)), &bytes);
  for (HMODULE module : modules) {
    if (void* const function = export_of(module, name)) return holding(function);
  }
  return {};
}

void* Library::address_of(const char* name) const {
  auto* const module = static_cast<HMODULE>(handle_.get());
  if (void* const function = export_of(module, name)) return function;
  for (HMODULE needed : needed_by(module)) {
    if (void* const function = export_of(needed, name)) return function;
  }
  return nullptr;
}

std::filesystem::path own_file() {
  constexpr DWORD longest = 32768;
  std::wstring file(longest, L'\0');
  file.resize(GetModuleFileNameW(
      module_at(reinterpret_cast<void*>(&own_file), GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT),
      file.data(), longest));
  return file;
}

}  // namespace kvattn::ggml
