// The one way to the kernels.
//
// By default they are compiled here, for this file's flags, and only for the stores that it names.
// With KVATTN_DISPATCH, which the target of kvattn_add_dispatch defines, they were compiled apart
// for several instruction sets.
#pragma once

#include <kvattn/kernel/descriptors.hpp>
#include <kvattn/simd/float_mode.hpp>

#include <string_view>

#ifdef KVATTN_DISPATCH

namespace kvattn::detail {

/// These choose the instruction set on first use. They throw ArgumentError if there is none to
/// choose, or if the format was not built.
const KernelSet& dispatched_kernels();
const KernelSet& dispatched_kernels(std::size_t needed_format);

}  // namespace kvattn::detail

namespace kvattn::detail::inline KVATTN_ABI {

inline const RowKernels& kernels() {
  static const RowKernels& chosen = *dispatched_kernels().rows;
  return chosen;
}

/// For the format with that `Number`.
template <std::size_t Number, unsigned Sides = every, unsigned Arrangements = every>
const Kernels* find_kernels() {
  return dispatched_kernels(Number).stores[Number];
}

}  // namespace kvattn::detail::inline KVATTN_ABI

#else

#include <kvattn/kernel/tables.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

KVATTN_INLINE constexpr const RowKernels& kernels() { return row_table; }

template <std::size_t Number, unsigned Sides = every, unsigned Arrangements = every>
const Kernels* find_kernels() {
  return &store_table<Formats::At<Number>, Sides, Arrangements>;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

#endif

namespace kvattn::detail::inline KVATTN_ABI {

/// The kernels of a valid format that is chosen at run time. A call compiles the kernels of every
/// format. `Deferred` is always void; it keeps a mere include of this header from compiling them.
template <class Deferred, std::size_t Number = 0>
const Kernels* any_kernels(Format format) {
  if constexpr (Number + 1 < Formats::infos.size()) {
    if (find_format(format) != Number) return any_kernels<Deferred, Number + 1>(format);
  }
  return find_kernels<Number>();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Why the matrix unit of `amx` or `neon_mmla` is not used, though the kernels are for it: the
/// system refused it, or it failed a check. It is empty in any other case. The first call makes
/// that check.
inline std::string_view isa_fallback() {
#if defined(KVATTN_DISPATCH)
  const char* const reason = detail::kernels().unit_failure();
#elif defined(KVATTN_MATRIX_UNIT)
  const char* const reason = detail::unit_failure();
#else
  const char* const reason = nullptr;
#endif
  return reason == nullptr ? "" : reason;
}

/// The instruction set of the kernels in use, such as "avx2"; docs/building.md lists them.
inline const char* isa() {
#if defined(KVATTN_DISPATCH)
  return isa_fallback().empty() ? detail::kernels().isa : detail::kernels().base_isa;
#elif defined(KVATTN_MATRIX_UNIT)
  return isa_fallback().empty() ? detail::simd::isa_name : detail::MatrixUnit::base_isa;
#else
  // Naming the table would compile its kernels here, and the linker might prefer them to a file's
  // that is optimized.
  return detail::simd::isa_name;
#endif
}

}  // namespace kvattn::inline KVATTN_ABI
