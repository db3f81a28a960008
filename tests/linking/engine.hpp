// What each of two differently compiled files reports.
#pragma once

#include <cstdint>

struct EngineReport {
  const char* isa;
  float output;
  std::uintptr_t kernel;  // the address of a kernel that it ran
};

EngineReport plain_engine();
EngineReport vector_engine();
