// Runs one attention node as llama.cpp does, and says whether the answer is right and who gave it.
// It links no ggml, so that it can meet any, whichever compiler built that.
//
// Its arguments are steps, which it takes first:
//   open FILE     loads a library of ggml
//   search FOLDER has ggml load the best backends there
//   unload        has ggml unload its CPU backend
//   reference     asks for ggml's reference kernels
//   throw         has a first run of the node end in an exception
#include <ggml-backend.h>
#include <ggml.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#define GGML(name) reinterpret_cast<decltype(&(name))>(find(#name))

namespace {

#ifdef _WIN32
void* open_library(const std::filesystem::path& file) {
  return LoadLibraryExW(absolute(file).c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
}
void* find_in(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}
#else
void* open_library(const std::filesystem::path& file) { return dlopen(file.c_str(), RTLD_NOW); }
void* find_in(void* library, const char* name) { return dlsym(library, name); }
#endif

std::vector<void*> libraries;

template <class Pointer>
Pointer needed(Pointer pointer, const char* what) {
  if (pointer != nullptr) return pointer;
  std::printf("there is no %s\n", what);
  std::exit(1);
}

void* find(const char* name) {
  void* function = nullptr;
  for (void* const library : libraries) {
    if (function == nullptr) function = find_in(library, name);
  }
  return needed(function, name);
}

ggml_backend_reg_t cpu() { return needed(GGML(ggml_backend_reg_by_name)("CPU"), "CPU backend"); }

template <class Function>
Function cpu_function(const char* name) {
  return reinterpret_cast<Function>(
      needed(GGML(ggml_backend_reg_get_proc_address)(cpu(), name), name));
}

struct Watch {
  ggml_tensor* node;
  bool throws;
  bool was_custom = false;

  static bool look(void* self) {
    auto& watch = *static_cast<Watch*>(self);
    watch.was_custom = std::string_view(GGML(ggml_op_name)(watch.node->op)) == "CUSTOM";
    if (std::exchange(watch.throws, false)) throw std::bad_alloc();
    return false;
  }
};

/// All keys are the same, and value t is t throughout, so each output is the mean of those.
void attend(ggml_backend_t backend, bool throws) {
  constexpr int dim = 32;
  constexpr int tokens = 513;
  ggml_context* const context = GGML(ggml_init)({1 << 20, nullptr, false});
  const auto counting = [&](int rows, int heads, float step) {
    ggml_tensor* const tensor = GGML(ggml_new_tensor_3d)(context, GGML_TYPE_F32, dim, rows, heads);
    for (int row = 0; row < rows * heads; ++row) {
      std::fill_n(static_cast<float*>(tensor->data) + row * dim, dim,
                  step * static_cast<float>(row));
    }
    return tensor;
  };
  Watch watch{GGML(ggml_flash_attn_ext)(context, counting(1, 4, 1), counting(tokens, 1, 0),
                                        counting(tokens, 1, 1), nullptr, 1, 0, 0),
              throws};
  ggml_cgraph* const graph = GGML(ggml_new_graph)(context);
  GGML(ggml_build_forward_expand)(graph, watch.node);
  cpu_function<ggml_backend_set_n_threads_t>("ggml_backend_set_n_threads")(backend, throws ? 1 : 2);
  cpu_function<ggml_backend_set_abort_callback_t>("ggml_backend_set_abort_callback")(
      backend, Watch::look, &watch);
  try {
    if (throws) GGML(ggml_backend_graph_compute)(backend, graph);
  } catch (const std::bad_alloc&) {
    std::printf("caught, with the node as %s\n", GGML(ggml_op_name)(watch.node->op));
  }
  const auto* const output = static_cast<const float*>(watch.node->data);
  const bool is_right =
      GGML(ggml_backend_graph_compute)(backend, graph) == GGML_STATUS_SUCCESS &&
      std::all_of(output, output + 4 * dim, [](float x) { return std::abs(x - 256) < 0.01F; });
  std::printf("%s by %s\n", is_right ? "right" : "wrong", watch.was_custom ? "kvattn" : "ggml");
  GGML(ggml_free)(context);
}

void run(const std::vector<std::filesystem::path>& words) {
  const auto has = [&](const char* step) {
    return std::count(words.begin(), words.end(), step) > 0;
  };
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "open") {
      libraries.push_back(needed(open_library(*++word), "such library"));
    } else if (*word == "search") {
      const std::u8string folder = (++word)->u8string();
      GGML(ggml_backend_load_all_from_path)(reinterpret_cast<const char*>(folder.c_str()));
    } else if (*word == "unload") {
      GGML(ggml_backend_unload)(cpu());
    }
  }
  ggml_backend* const backend = needed(GGML(ggml_backend_init_by_name)("CPU", nullptr), "backend");
  if (has("reference")) {
    cpu_function<void (*)(ggml_backend_t, bool)>("ggml_backend_cpu_set_use_ref")(backend, true);
  }
  attend(backend, has("throw"));
  GGML(ggml_backend_free)(backend);
}

}  // namespace

#ifdef _WIN32
int wmain(int argc, wchar_t** argv) {
#else
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test
#endif
  run({argv + 1, argv + argc});
  return 0;
}
