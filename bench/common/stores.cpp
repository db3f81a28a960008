#include "common/stores.hpp"

namespace kvattn::bench {

detail::StoreSpec StoreChoice::spec() const { return detail::store_spec(format, layout); }

}  // namespace kvattn::bench
