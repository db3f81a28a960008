// How exceptions become statuses, so that none crosses the C interface.
#pragma once

#include <kvattn/kvattn.h>

namespace kvattn::c {

/// The status for the exception that is being handled.
kvattn_status* current_status() noexcept;

/// Null if `call` returns, or else the status for what it throws.
template <class Call>
kvattn_status* guarded(const Call& call) noexcept {
  try {
    call();
    return nullptr;
  } catch (...) {
    return current_status();
  }
}

}  // namespace kvattn::c
