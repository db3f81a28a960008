// Shared libraries, as each system's dynamic loader gives them.
#pragma once

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>

/// ggml's function of that name in a `Library`, with the type that the headers give it.
#define GGML_FUNCTION(library, name) (library).need<decltype(&(name))>(#name)

/// Marks a function that other libraries may find.
#ifdef _WIN32
#define KVATTN_EXPORT extern "C" [[gnu::dllexport]]
#else
#define KVATTN_EXPORT extern "C" [[gnu::visibility("default")]]
#endif

namespace kvattn::ggml {

/// Keeps a library loaded. One that was not found is empty, and has no functions.
class Library {
 public:
  Library() = default;
  static Library load(const std::filesystem::path& path);
  /// The library, or the program, whose code or static data is at `address`.
  static Library holding(const void* address);
  /// The first that defines `name`, of those that are loaded.
  static Library first_with(const char* name);
  /// This copy of kvattn.
  static Library own() {
    static const char inside = 0;
    return holding(&inside);
  }

  bool operator==(const Library&) const = default;
  explicit operator bool() const { return handle_ != nullptr; }

  /// Searches it and the libraries that it needs. Returns null if none has the function.
  template <class Function = void*>
  Function find(const char* name) const {
    return reinterpret_cast<Function>(handle_ == nullptr ? nullptr : address_of(name));
  }
  /// Throws if none has it.
  template <class Function>
  Function need(const char* name) const {
    const auto function = find<Function>(name);
    if (function == nullptr) throw std::runtime_error(std::string("it has no ") + name);
    return function;
  }

 private:
  explicit Library(void* handle);
  void* address_of(const char* name) const;

  std::shared_ptr<void> handle_;
};

/// The file from which this copy of kvattn was loaded.
std::filesystem::path own_file();

}  // namespace kvattn::ggml
