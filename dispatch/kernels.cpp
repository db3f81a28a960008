// All the kernels of one instruction set. kvattn_add_dispatch compiles it once for each, and
// defines KVATTN_SET, its name, and KVATTN_PRECISIONS, a bit for each precision that is wanted.
#include <kvattn/kernel/tables.hpp>

namespace kvattn::detail {
namespace {

template <Precision P>
constexpr void add_tables(KernelSet& set) {
  if constexpr ((KVATTN_PRECISIONS & only(P)) != 0) {
    set.stores[static_cast<int>(P)] = &store_table<P>;
    if constexpr (traits(P).offset) set.channels[static_cast<int>(P)] = &channel_table<P>;
  }
}

template <int... P>
constexpr KernelSet make_set(std::integer_sequence<int, P...>) {
  KernelSet set{&row_table, {}, {}};
  (add_tables<Precision{P}>(set), ...);
  return set;
}

}  // namespace

// A constant, so that nothing here runs before the CPU has been asked.
extern constexpr KernelSet KVATTN_SET =
    make_set(std::make_integer_sequence<int, std::size(precision_table)>{});

}  // namespace kvattn::detail
