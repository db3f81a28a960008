// Works out the size of a recurrent layer's state.
#pragma once

#include "tune/config/fields.hpp"

namespace kvattn::bench {

/// The numbers that one layer keeps for a sequence: its state, and the earlier inputs that its
/// convolution needs. It is 0 if the fields do not tell.
Index recurrent_state_values(const Fields& fields);

}  // namespace kvattn::bench
