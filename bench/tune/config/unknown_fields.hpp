// Finds, by their names, the fields of a config that bear on the cache and that nothing here reads.
#pragma once

#include "tune/config/fields.hpp"

namespace kvattn::bench {

/// Throws UnknownModel, which names all such fields. One that is false, 0 or empty is switched off.
void refuse_unknown_fields(const Fields& fields);

/// For a config that does not say which of its layers attend: throws UnknownModel if a field shows
/// that some are recurrent.
void refuse_recurrent_fields(const Fields& fields);

}  // namespace kvattn::bench
