#include "settings.hpp"

#include <kvattn/core/error.hpp>

#include <algorithm>
#include <cstdlib>
#include <locale>
#include <sstream>
#include <string>

namespace kvattn::ggml {
namespace {

/// Whether a variable has its `usual` value, or none, and not the `other` one.
bool is_usual(const std::string& name, const std::string& usual, const std::string& other) {
  const char* const setting = std::getenv(name.c_str());
  if (setting == nullptr || *setting == '\0' || setting == usual) return true;
  if (setting == other) return false;
  detail::fail({name, " is '", setting, "'; it must be ", usual, " or ", other});
}

/// A number from 0 to 1, or else 0 if the variable has no value.
float share_in(const char* name) {
  const char* const setting = std::getenv(name);
  if (setting == nullptr || *setting == '\0') return 0;
  std::istringstream text(setting);
  text.imbue(std::locale::classic());  // not the program's, which may have a decimal comma
  float share = 0;
  if (text >> share && text.eof() && share >= 0 && share <= 1) return share;
  detail::fail({name, " is '", setting, "'; it must be a number from 0 to 1, such as 0.008"});
}

}  // namespace

// The codes of q5_1 lie far from the middle of a byte, where rounded factors would lose 4 bits.
Arithmetic Settings::arithmetic_for(std::initializer_list<const CacheType*> types) const {
  return std::ranges::count(types, "q5_1", &CacheType::name) > 0 ? Arithmetic::fast : arithmetic;
}

const Settings& settings() {
  static const Settings read{
      is_usual("KVATTN_GGML_ARITHMETIC", "fast", "relaxed") ? Arithmetic::fast
                                                            : Arithmetic::relaxed,
      is_usual("KVATTN_GGML_EXACT", "on", "off"), share_in("KVATTN_GGML_SAMPLE_BELOW")};
  return read;
}

}  // namespace kvattn::ggml
