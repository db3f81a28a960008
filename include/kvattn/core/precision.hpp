// The kinds of number that rows and stores hold.
#pragma once

namespace kvattn {

/// How one value is encoded. Rows hold the first three; a store holds any.
enum class Precision { f32, f16, bf16, u8, s8, u4, s4, compact4, compact3 };

}  // namespace kvattn
