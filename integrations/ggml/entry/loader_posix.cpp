#include <dlfcn.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#endif

#include <cstdint>
#include <vector>

#include "loader.hpp"

namespace kvattn::ggml {
namespace {

/// Null for an address in no file.
const char* file_at(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) == 0 ? nullptr : info.dli_fname;
}

/// In the order of loading. The first is the program.
std::vector<std::string> loaded_files() {
  std::vector<std::string> files;
#ifdef __APPLE__
  for (std::uint32_t i = 0; const char* const file = _dyld_get_image_name(i); ++i) {
    files.emplace_back(file);
  }
#else
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* list) {
        static_cast<decltype(files)*>(list)->emplace_back(library->dlpi_name);
        return 0;
      },
      &files);
#endif
  return files;
}

}  // namespace

Library::Library(void* handle) {
  if (handle != nullptr) handle_.reset(handle, dlclose);
}

Library Library::load(const std::filesystem::path& path) {
  return Library(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
}

Library Library::holding(const void* address) {
  const char* const file = file_at(address);
  if (file == nullptr) return {};
  void* const library = dlopen(file, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD);
  return Library(library != nullptr ? library : dlopen(nullptr, RTLD_LAZY));  // else the program
}

Library Library::first_with(const char* name) {
  if (void* const global = Library(dlopen(nullptr, RTLD_LAZY)).find(name)) return holding(global);
  for (const std::string& file : loaded_files()) {
    const Library library(dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD));
    if (void* const local = library.find(name)) return holding(local);
  }
  return {};
}

void* Library::address_of(const char* name) const { return dlsym(handle_.get(), name); }

std::filesystem::path own_file() { return file_at(reinterpret_cast<void*>(&own_file)); }

}  // namespace kvattn::ggml
