// All the kernels of one instruction set. kvattn_add_dispatch compiles it once for each, and
// defines KVATTN_SET, its name, and KVATTN_PRECISIONS, a bit for each precision that is wanted.
#include <kvattn/kernel/load/ggml_types.hpp>
#include <kvattn/kernel/tables.hpp>

namespace kvattn::detail {
namespace {

template <class F>
constexpr const Kernels* table_if_wanted() {
  if constexpr ((KVATTN_PRECISIONS & only(F::precision)) != 0) return &store_table<F>;
  return nullptr;
}

template <class... F>
constexpr KernelSet make_set(FormatList<F...>) {
  return {&row_table, &ggml_unpackers, {table_if_wanted<F>()...}};
}

}  // namespace

// A constant, so that nothing here runs before the CPU has been asked.
extern constexpr KernelSet KVATTN_SET = make_set(Formats{});

}  // namespace kvattn::detail
