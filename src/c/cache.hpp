// The handle of a `ModelCache`.
#pragma once

#include <kvattn/kvattn.h>
#include <kvattn/kvattn.hpp>

#include <memory>

struct kvattn_cache {
  /// Steps share it, so that a caller may free the handles in any order, as garbage collectors do.
  std::shared_ptr<kvattn::ModelCache> model;
};
