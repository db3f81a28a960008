// Times a call.
#pragma once

#include <chrono>

namespace engine {

template <class Call>
double seconds_for(Call call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace engine
