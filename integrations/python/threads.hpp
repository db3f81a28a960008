// The threads that calls from Python run on.
#pragma once

#include "calls.hpp"

namespace kvattn::python {

struct TorchTeam;

/// An executor for one call: torch's OpenMP threads if they can be used, and else a pool of our
/// own. Making one needs the GIL, and using it does not.
class Threads {
 public:
  Threads();

  int threads() const { return count_; }
  void run(int shares, Task task) const;

 private:
  int count_ = 1;
  const TorchTeam* team_ = nullptr;
  int team_size_ = 0;
};

}  // namespace kvattn::python
