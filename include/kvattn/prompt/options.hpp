// The options for saving and loading a prompt file, and what a load returns.
#pragma once

#include <kvattn/core/index.hpp>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvattn {

struct SaveOptions {
  /// Identifies the model, in up to 4,096 bytes. Change it whenever the keys and values would.
  std::string_view model = {};
  /// The ids of the sequence's tokens, for a later `match`. One id for each token is trusted. Any
  /// other number may be from before an edit or a cut, so `match` stops at the first token that one
  /// of those changed. After cuts alone, one id too many is trusted as well, as an engine's last
  /// sampled token has not run yet. Files of versions 1 and 2 do not record edits, so one that has
  /// two or more ids too many matches nothing.
  std::span<const std::int32_t> tokens = {};
  /// A hash of the model's weights, or 0 for none.
  std::uint64_t fingerprint = 0;
};

struct LoadOptions {
  /// The model name that the file must have been saved with. Empty accepts any.
  std::string_view model = {};
  /// The token ids of a new prompt. If set, only its common prefix with the saved ids is loaded.
  std::optional<std::span<const std::int32_t>> match = {};
  /// A file that was saved with another fingerprint is refused. 0, here or there, matches any.
  std::uint64_t fingerprint = 0;
};

struct PromptInfo {
  /// The number of tokens loaded. If layers differ in length, it is the number of saved ids if some
  /// layer has that many tokens, and otherwise the longest layer's length.
  Index length = 0;
  std::string model = {};
  std::vector<std::int32_t> tokens = {};  // all the saved ids, matched or not
  std::uint64_t fingerprint = 0;
};

}  // namespace kvattn
