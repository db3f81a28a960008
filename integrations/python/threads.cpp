#include "threads.hpp"

#include <dlfcn.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <kvattn/core/system/cgroup.hpp>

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
  int (*pause)(int kind) = nullptr;  // from OpenMP 5 on
  bool handles_forks = false;        // LLVM's and Intel's do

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
    find(pause, "omp_pause_resource_all");
    handles_forks = dlsym(library, "__kmpc_fork_call") != nullptr;
  }

  /// Returns whether a child of this thread can use the runtime. In GNU's, the child would wait for
  /// ever for the threads of its parent's team, unless those have ended.
  bool prepare_for_fork() const {
    constexpr int omp_pause_soft = 1;
    return handles_forks || (pause != nullptr && pause(omp_pause_soft) == 0);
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

// The GIL guards these.
std::optional<int> chosen_threads;
int usual_threads = 1;
int quota_threads = most_threads;
bool has_lost_team = false;  // in a fork

thread_local bool child_loses_team = false;
programs::Pool* pool = nullptr;

/// Null if there is none that can be used.
const TorchTeam* torch_team() {
  const Torch* const torch = loaded_torch();
  if (torch == nullptr || has_lost_team) return nullptr;
  static const TorchTeam* team = nullptr;  // making it runs Python, so no lock may guard it
  if (team == nullptr) team = new TorchTeam(*torch);
  return team->parallel != nullptr ? team : nullptr;
}

}  // namespace

Threads::Threads() : count_(chosen_threads.value_or(usual_threads)) {
  const Torch* const torch = loaded_torch();
  if (torch == nullptr) return;
  team_size_ = nb::cast<int>(torch->get_num_threads());
  count_ = std::min(team_size_, chosen_threads.value_or(quota_threads));
  // The idle threads of a team that exceeds the quota would spend it on spinning.
  if (team_size_ <= std::max(count_, quota_threads)) team_ = torch_team();
}

void Threads::run(int shares, Task task) const {
  if (team_ != nullptr) return team_->run(team_size_, shares, task);
  pool->run(shares, task);
}

void bind_threads(nb::module_& module) {
  pool = new programs::Pool;
  const auto before_fork = [] {
    const TorchTeam* const team = torch_team();
    child_loses_team = team != nullptr && !team->prepare_for_fork();
  };
  const auto in_child = [] {
    pool = new programs::Pool;  // it has none of the old pool's threads
    has_lost_team = has_lost_team || child_loses_team;
  };
  at_fork(
      before_fork, [] {}, in_child);
  quota_threads = detail::os::within_cpu_quota(most_threads);
  const nb::object count = nb::module_::import_("kvattn._machine").attr("usual_threads");
  usual_threads = nb::cast<int>(count(most_threads, quota_threads));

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
      R"(Sets the most threads that a call uses; None restores the default.

With torch loaded, a call runs on torch's OpenMP threads, and never uses more than torch does.
Otherwise the default is OMP_NUM_THREADS, or else one thread for each CPU.

A container's CPU quota, rounded up, limits the counts that come from the CPUs or from torch. If
torch has more threads than that, the package uses threads of its own.)");
}

}  // namespace kvattn::python
