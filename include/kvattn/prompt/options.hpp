// What a prompt file says of itself, on the way in and on the way out.
#pragma once

#include <kvattn/core/index.hpp>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvattn {

struct SaveOptions {
  /// Any name of up to 4,096 bytes that changes whenever the keys and values would.
  std::string_view model = {};
  /// The ids of the sequence's tokens, for a later `match`.
  std::span<const std::int32_t> tokens = {};
};

struct LoadOptions {
  /// The file must have this name. Left empty, any will do.
  std::string_view model = {};
  /// The ids of a new prompt: load only as many tokens as the saved ids share with its start.
  std::optional<std::span<const std::int32_t>> match = {};
};

struct PromptInfo {
  /// The tokens that were loaded. If layers differ, it is the number of saved ids where a layer
  /// has as many tokens, and else the longest layer's.
  Index length = 0;
  std::string model = {};
  std::vector<std::int32_t> tokens = {};  // all the saved ids, matched or not
};

}  // namespace kvattn
