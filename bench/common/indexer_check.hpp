// Checks an indexer's scores against float64, and its choice against those scores.
#pragma once

#include "common/inputs.hpp"
#include "common/team.hpp"

namespace kvattn::bench {

/// `view` has the inputs' keys in that format. The errors are those of some keys' scores, relative
/// to their spread: what all have in common does not change a choice. Throws Error if the choice is
/// not that of the scores.
Errors check_indexer(const CacheView& view, Format format, const Inputs& inputs, Team threads);

}  // namespace kvattn::bench
