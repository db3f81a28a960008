// What the tuner times on less than the user's whole workload: the screening of layouts, a prefill
// cache, and a `ModelCache`'s pages.
#pragma once

#include "tune/settings.hpp"

namespace kvattn::bench {

/// A smaller workload with the same kind of strides: it keeps two sequences, and many tokens.
Workload shrink(Workload workload);

/// What to search for a prefill cache: a chunk of a prompt, in the formats of `choice`.
Settings prefill_settings(Settings settings, const CacheChoice& choice);

/// The search for a `ModelCache`'s layouts, in the formats of `choice`. It lays out each page
/// alone, so the slot axis of every order comes first.
Settings paged_settings(Settings settings, const CacheChoice& choice);

}  // namespace kvattn::bench
