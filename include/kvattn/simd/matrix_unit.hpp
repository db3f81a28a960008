// The matrix unit that this file's flags select, as `MatrixUnit`. Include it only if there is one.
//
// A step is 32 bits of the summed axis: two bf16, or four bytes. A unit has these members:
//
//   base_isa            the instruction set that is left without it
//   rows, width         the rows of a panel, and its most vectors of results
//   steps               it takes a multiple of so many
//   job_rows            how many rows should share the packing of a tile
//   ask()               why the program may not use it, or null
//   is_in_vectors       whether it works on vector registers. It then has `join_steps` and
//                       `join_rows`, which its operands must have passed, and can serve few rows.
//                       If not, it has `set_up` and `tear_down` for each thread, and is much faster
//                       than the vectors.
//   Sums<InBytes, N>    a whole panel's sums, in float or int32, with `clear`, `load`, `store` and
//                       `add(factors, stride, cells, cell_stride, steps)`. `factors` are
//                       [row][step], and unsigned if they are bytes; `cells` are [step][result].
//                       Only one may be in use at a time.
#pragma once

#include <kvattn/core/saved_state.hpp>

#if defined(KVATTN_UNIT_AMX)
#include <kvattn/simd/amx.hpp>
#elif defined(KVATTN_UNIT_MMLA)
#include <kvattn/simd/mmla.hpp>
#endif
