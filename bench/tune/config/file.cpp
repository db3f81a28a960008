#include "tune/config/file.hpp"

#include <kvattn/core/error.hpp>

#include <fmt/format.h>
#include <rapidjson/document.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <string_view>

#include "common/machine.hpp"

namespace kvattn::bench {
namespace {

// NOLINTNEXTLINE(misc-no-recursion): its depth is bounded
nlohmann::json converted(const rapidjson::Value& value, int depth) {
  constexpr int deepest = 100;  // copying or printing a value recurses as deep as it is nested
  if (depth > deepest) throw ArgumentError("it is nested too deeply to be a config.json");
  if (value.IsBool()) return value.GetBool();
  if (value.IsInt64()) return value.GetInt64();
  if (value.IsNumber()) return value.GetDouble();
  if (value.IsString()) return std::string(value.GetString(), value.GetStringLength());
  if (value.IsNull()) return nullptr;
  if (value.IsArray()) {
    nlohmann::json items = nlohmann::json::array();
    for (const auto& item : value.GetArray()) items.push_back(converted(item, depth + 1));
    return items;
  }
  nlohmann::json members = nlohmann::json::object();
  for (auto member = value.MemberBegin(); member != value.MemberEnd(); ++member) {
    members[member->name.GetString()] = converted(member->value, depth + 1);
  }
  return members;
}

}  // namespace

std::string read_config_text(const std::string& path) {
  std::ifstream file(path_of(path), std::ios::binary);
  if (!file) throw ArgumentError(std::strerror(errno));
  constexpr std::size_t most_bytes = std::size_t{16} << 20;
  std::string text;
  for (char part[1 << 16]; file.read(part, sizeof part).gcount() > 0;) {
    text.append(part, static_cast<std::size_t>(file.gcount()));
    if (text.size() > most_bytes) throw ArgumentError("it is too large to be a config.json");
  }
  return text;
}

nlohmann::json parse_config_text(const std::string& text) {
  constexpr unsigned flags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseCommentsFlag |
                             rapidjson::kParseTrailingCommasFlag | rapidjson::kParseIterativeFlag;
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> letters(bytes);
  rapidjson::Document root;
  if (root.ParseStream<flags, rapidjson::AutoUTF<unsigned>>(letters).HasParseError()) {
    const auto before = std::string_view(text).substr(0, root.GetErrorOffset());
    throw ArgumentError(fmt::format("it is not JSON, at line {}: {}",
                                    1 + std::ranges::count(before, '\n'),
                                    rapidjson::GetParseError_En(root.GetParseError())));
  }
  if (!root.IsObject()) throw ArgumentError("it must hold a JSON object");
  return converted(root, 0);
}

}  // namespace kvattn::bench
