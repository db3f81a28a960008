// What the tuner's tests share.
#pragma once

#include <kvattn/core/error.hpp>

#include <gmock/gmock.h>

#include <iterator>
#include <sstream>

#include "tune/arguments.hpp"
#include "tune/config/model_config.hpp"

namespace kvattn::bench {

/// Matches a callable that throws a `Kind` whose message holds `cause`.
template <class Kind = ArgumentError>
auto refuses(const char* cause) {
  return ::testing::ThrowsMessage<Kind>(::testing::HasSubstr(cause));
}

/// A line for each kind of layer.
inline std::string kinds_of(const Model& model) {
  std::string lines;
  for (const LayerKind& kind : model.kinds) lines += describe(kind) + "\n";
  return lines;
}

inline std::string kinds_in(const std::string& config) {
  return kinds_of(parse_model_config(config));
}

inline Job job_for(const std::string& command_line) {
  std::istringstream words(command_line);
  return parse_arguments({std::istream_iterator<std::string>(words), {}}).value();
}

}  // namespace kvattn::bench
