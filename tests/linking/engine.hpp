// What each of two differently compiled files reports.
#pragma once

#include <cstdint>

struct EngineReport {
  const char* isa;
  float output;
  std::uintptr_t kernel;  // the address of a kernel that it ran
  const void* view;
};

/// Each attends over its own cache or, given one, over the other's `CacheView`.
EngineReport plain_engine(const void* foreign_view = nullptr);
EngineReport vector_engine(const void* foreign_view = nullptr);
