// The library as a file that ggml finds, among the builds of its CPU backend.
//
// ggml loads each of those, asks for its score, unloads it, and then loads the best for good. This
// one outscores the best in its folder, loads that, hooks it, and returns its registration.
#include <filesystem>

#include "hooks.hpp"

namespace kvattn::ggml {
namespace {

#ifdef _WIN32
constexpr std::wstring_view backend_stem = L"ggml-cpu";
constexpr std::wstring_view backend_suffix = L".dll";
#else
constexpr std::string_view backend_stem = "libggml-cpu";
constexpr std::string_view backend_suffix = ".so";
#endif

using Score = int (*)();
using Registration = ggml_backend_reg_t (*)();

struct Candidate {
  Library library;
  const char* registration = "ggml_backend_init";
  int score = 0;
};

/// The build that ggml would choose in our folder: that with the best score, else the plain one.
Candidate best_in_folder() {
  const std::filesystem::path folder = absolute(own_file()).parent_path();
  std::filesystem::path plain;
  Candidate best;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    const auto stem = file.stem().native();
    if (!stem.starts_with(backend_stem) || file.extension() != backend_suffix) continue;
    if (stem == backend_stem) {
      plain = file;
    } else if (stem[backend_stem.size()] == '-') {
      const Library library = Library::load(file);
      const auto score = library.find<Score>("ggml_backend_score");
      if (score == nullptr || library == Library::own()) continue;
      if (const int its = score(); its > best.score) best = {.library = library, .score = its};
    }
  }
  if (best.library || plain.empty()) return best;
  const Library library = Library::load(plain);
  const auto score = library.find<Score>("ggml_backend_score");
  return {.library = score == nullptr || score() > 0 ? library : Library()};
}

/// Its library is empty if there is none, or if another copy of kvattn sees to it.
Candidate real_backend() noexcept try {
  if (!is_first_copy()) return {};
  Candidate best = best_in_folder();
  if (best.library.find(best.registration) != nullptr) return best;
  // The program links it, or has loaded it before the file that GGML_BACKEND_PATH names.
  return {.library = Library::first_with(cpu_library_mark), .registration = cpu_library_mark};
} catch (const std::exception&) {
  return {};
}

}  // namespace
}  // namespace kvattn::ggml

/// With 0, ggml goes on as if this file were not there.
KVATTN_EXPORT int ggml_backend_score() {
  const kvattn::ggml::Candidate real = kvattn::ggml::real_backend();
  return real.library ? real.score + 1 : 0;
}

KVATTN_EXPORT ggml_backend_reg_t ggml_backend_init() {
  using namespace kvattn::ggml;
  // ggml keeps only our file loaded, and the registration lies in the other.
  static const Candidate& real = *new Candidate(real_backend());
  if (!real.library) return nullptr;
  ggml_backend_reg* const registration = real.library.find<Registration>(real.registration)();
  hook_device(real.library);
  return registration;
}
