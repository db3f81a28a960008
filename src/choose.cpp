// Picks the best kernels that this CPU runs. kvattn_add_dispatch lists those it built in
// KVATTN_SETS.
#include <kvattn/core/error.hpp>
#include <kvattn/core/text.hpp>
#include <kvattn/simd/cpu.hpp>
#include <kvattn/view/kernels.hpp>

#include <cstdlib>
#include <functional>
#include <string>
#include <string_view>

namespace kvattn::detail {

extern const KernelSet KVATTN_SETS;

namespace {

const KernelSet* find_built(std::string_view name) {
  const std::reference_wrapper<const KernelSet> built[] = {KVATTN_SETS};
  for (const KernelSet& set : built) {
    if (name == set.rows->isa) return &set;
  }
  return nullptr;
}

const KernelSet& choose() {
  const char* const setting = std::getenv("KVATTN_ISA");
  const std::string_view most = setting == nullptr ? "" : setting;
  const KernelSet* best = nullptr;
  bool reached = false;
  std::string names;
  for (const auto& [name, runs] : simd::instruction_sets()) {
    if (const KernelSet* set = find_built(name); set != nullptr && runs && !reached) best = set;
    reached = reached || most == name;
    names += (names.empty() ? "" : ", ") + std::string(name);
  }
  if (!most.empty() && !reached) {
    fail({"the environment's KVATTN_ISA is ", in_quotes(most), "; it must be one of ", names});
  }
  if (best == nullptr) {
    fail({"this program has no kernels that this CPU runs", reached ? " and KVATTN_ISA allows" : "",
          "; add a lower instruction set to the ISAS of kvattn_add_dispatch"});
  }
  return *best;
}

}  // namespace

const KernelSet& dispatched_kernels() {
  static const KernelSet& chosen = choose();
  return chosen;
}

const KernelSet& dispatched_kernels(std::size_t needed_format) {
  const KernelSet& set = dispatched_kernels();
  if (set.stores[needed_format] == nullptr) {
    fail({"this program has no ", Formats::infos[needed_format]->name,
          " kernels; add them to the PRECISIONS of kvattn_add_dispatch"});
  }
  return set;
}

}  // namespace kvattn::detail
