// The search. Keys and values cost time independently, so each side's layouts are screened on a
// small cache with the other side fixed. Only the best pairs are then timed at full size.
#pragma once

#include <functional>
#include <string>

#include "tune/settings.hpp"

namespace kvattn::bench {

using ShowProgress = std::function<void(const std::string&)>;

/// Throws CapacityError if the search needs more than `memory` bytes.
void check_memory(const Settings& settings, Index memory);

/// Uses at most `memory` bytes. Throws CapacityError, before it allocates, if they are too few.
Results search(const Settings& settings, Index memory, const ShowProgress& show);

}  // namespace kvattn::bench
