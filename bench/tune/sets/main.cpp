// kvattn-tune-sets: takes each instruction set's turns for a tuner that is compiled for only one.
#include <cstdio>

#include "common/machine.hpp"
#include "common/set_trial.hpp"

int main(int argc, char** argv) try {
  kvattn::bench::take_set_turn(kvattn::bench::program_arguments(argc, argv));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
