#include "threads.hpp"

#include <dlfcn.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <pthread.h>

#include <algorithm>

#include "../../src/pool.hpp"
#include "torch.hpp"

namespace kvattn::python {

/// The OpenMP runtime that torch has loaded. The module links no runtime of its own, as that could
/// run beside torch's or replace it. GNU's, LLVM's and Intel's all have these functions.
struct TorchTeam {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
  int (*thread_count)() = nullptr;

  explicit TorchTeam(const Torch& torch) {
    const auto file = nb::cast<std::filesystem::path>(torch.module.attr("_C").attr("__file__"));
    void* const library = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return;
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
    };
    find(parallel, "GOMP_parallel");
    find(thread_number, "omp_get_thread_num");
    find(thread_count, "omp_get_num_threads");
  }

  /// Always on the whole team: libgomp ends and restarts threads when a team's size changes.
  void run(int size, int shares, Task task) const {
    auto work = [&] {
      for (int i = thread_number(); i < shares; i += thread_count()) task(i);
    };
    parallel([](void* erased) { (*static_cast<decltype(work)*>(erased))(); }, &work,
             static_cast<unsigned>(size), 0);
  }
};

namespace {

constexpr int most_threads = 1024;

// The GIL guards these two.
std::optional<int> chosen_threads;
int usual_threads = 1;

programs::Pool* pool = nullptr;

}  // namespace

Threads::Threads() : count_(chosen_threads.value_or(usual_threads)) {
  const Torch* const torch = loaded_torch();
  if (torch == nullptr) return;
  static const TorchTeam team(*torch);
  if (team.parallel != nullptr) team_ = &team;
  team_size_ = nb::cast<int>(torch->get_num_threads());
  count_ = std::min(team_size_, chosen_threads.value_or(most_threads));
}

void Threads::run(int shares, Task task) const {
  if (team_ != nullptr) return team_->run(team_size_, shares, task);
  pool->run(shares, task);
}

void bind_threads(nb::module_& module) {
  const auto new_pool = [] { pool = new programs::Pool; };
  new_pool();
  pthread_atfork(nullptr, nullptr, new_pool);  // a child has none of the old pool's threads
  const nb::object count = nb::module_::import_("kvattn._machine").attr("usual_threads");
  usual_threads = nb::cast<int>(count(most_threads));

  module.def(
      "get_num_threads", [] { return Threads().threads(); },
      "The most threads that a call would use now.");
  module.def(
      "set_num_threads",
      [](std::optional<Index> threads) {
        if (threads && (*threads < 1 || *threads > most_threads)) {
          refuse("threads is ", *threads, "; it must be from 1 to ", most_threads, ", or None");
        }
        chosen_threads = threads;
      },
      nb::arg("threads").none(),
      "Sets the most threads that a call uses; None restores the default. With torch loaded, it "
      "never uses more than torch does.");
}

}  // namespace kvattn::python
