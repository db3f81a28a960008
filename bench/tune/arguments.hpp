// The tuner's command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tune/settings.hpp"

namespace kvattn::bench {

/// Takes the arguments after the program's name. For --help it prints the help and returns nothing.
/// Throws ArgumentError.
std::optional<Job> parse_arguments(std::vector<std::string> arguments);

}  // namespace kvattn::bench
