#include "report.hpp"

#include <kvattn/kvattn.hpp>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <span>
#include <string_view>

namespace kvattn::ggml::report {
namespace {

using Line = std::array<char, 400>;

/// What a line says of a node. A model has few kinds.
struct Kind {
  std::int64_t query_heads;
  std::int64_t heads;
  std::int64_t key_dim;
  std::int64_t value_dim;
  const char* key_type;
  const char* value_type;

  Kind(const Host& host, const Node& node)
      : query_heads(node.queries->ne[2]),
        heads(node.keys->ne[2]),
        key_dim(node.keys->ne[0]),
        value_dim(node.values->ne[0]),
        key_type(host.type_name(node.keys->type)),
        value_type(host.type_name(node.values->type)) {}
  Kind() = default;
  bool operator==(const Kind&) const = default;

  Line text() const {
    Line line;
    std::snprintf(line.data(), line.size(),
                  "%" PRId64 " query / %" PRId64 " KV heads, %s keys of %" PRId64
                  ", %s values of %" PRId64,
                  query_heads, heads, key_type, key_dim, value_type, value_dim);
    return line;
  }
};

enum class Level { unread, quiet, summary, detail };

/// It has no destructor, so that it serves until the process ends.
struct State {
  std::mutex mutex;
  Level level = Level::unread;
  std::int64_t graphs = 0;
  std::int64_t taken = 0;
  std::int64_t left = 0;
  bool said_why_not = false;
  bool was_scattered = false;
  Line why_not = {};  // the first cause, until it is said

  /// The lines of detail that were said. A reason is known by its hash.
  std::array<std::pair<Kind, std::size_t>, 64> said = {};
  std::size_t said_count = 0;
};
constinit State state;

Level read_level() {
  const char* const setting = std::getenv("KVATTN_GGML_LOG");
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name == "quiet") return Level::quiet;
  if (name == "detail") return Level::detail;
  if (!name.empty() && name != "summary") {
    std::fprintf(stderr, "kvattn: KVATTN_GGML_LOG is '%s'; it must be quiet, summary or detail\n",
                 setting);
  }
  return Level::summary;
}

/// Holds the lock while it lives.
class Report {
 public:
  Report() {
    if (state.level == Level::unread) state.level = read_level();
  }

  template <class... Arguments>
  void say(Level level, const char* format, Arguments... arguments) const {
    if (state.level < level) return;
    std::fprintf(stderr, format, arguments...);
  }

  /// Whether to print a line of detail: once for each kind and reason. A taken node has no reason.
  static bool is_new_detail(const Kind& kind, std::string_view reason) {
    if (state.level < Level::detail || state.said_count == state.said.size()) return false;
    const std::pair entry(kind, std::hash<std::string_view>{}(reason));
    if (std::ranges::count(std::span(state.said).first(state.said_count), entry) > 0) return false;
    state.said[state.said_count++] = entry;
    return true;
  }

  void leave(const Kind& kind, const char* reason) const {
    ++state.left;
    if (!is_new_detail(kind, reason)) return;
    say(Level::detail, "kvattn: left to ggml: %s: %s\n", kind.text().data(), reason);
  }

  void say_why_not(const char* cause) const {
    if (state.taken > 0 || std::exchange(state.said_why_not, true)) return;
    say(Level::summary, "kvattn: took over nothing: %s\n", cause);
  }

 private:
  std::scoped_lock<std::mutex> lock_{state.mutex};
};

constexpr const char* scattered = "ggml is faster where the mask is sparse, or may be";

/// For a program that has run graphs, of which none gave a cause.
const char* likely_cause() {
  return state.was_scattered ? scattered
                             : "no attention ran on the CPU; layers on a GPU keep theirs there";
}

/// Prints the totals at exit, and why nothing was taken. Silent if the program never called ggml.
[[gnu::destructor]] void say_totals() {
  // A child of fork may have inherited the lock.
  if (state.level == Level::unread || !std::unique_lock(state.mutex, std::try_to_lock)) return;
  const Report report;
  report.say_why_not(likely_cause());
  report.say(Level::detail,
             "kvattn: took over %" PRId64 " nodes in all, and left %" PRId64 " to ggml\n",
             state.taken, state.left);
}

}  // namespace

void taken(const Host& host, const Node& node) noexcept {
  const Report report;
  const Kind kind(host, node);
  ++state.taken;
  const bool is_new = Report::is_new_detail(kind, "");
  if (state.taken > 1 && !is_new) return;
  report.say(Level::summary, "kvattn: took over flash attention: %s, on %s kernels\n",
             kind.text().data(), isa());
}

void left(const Host& host, const Node& node, const char* reason) noexcept {
  const Report report;
  const Kind kind(host, node);
  report.leave(kind, reason);
  if (state.why_not[0] != '\0') return;
  std::snprintf(state.why_not.data(), state.why_not.size(), "%s (%s keys, %s values)", reason,
                kind.key_type, kind.value_type);
}

void left_for_speed(const Host& host, const Node& node) noexcept {
  const Report report;
  report.leave(Kind(host, node), scattered);
  state.was_scattered = true;
}

void flash_attention_is_off() noexcept {
  const Report report;
  if (state.why_not[0] != '\0') return;
  std::snprintf(state.why_not.data(), state.why_not.size(), "%s",
                "flash attention is off; pass -fa on to llama.cpp, -fa to whisper.cpp, or "
                "flash_attn=True in Python");
}

void failed(const char* cause) noexcept {
  Report().say(Level::summary, "kvattn: attention failed: %s\n", cause);
}

void graph_is_read() noexcept {
  const Report report;
  if (state.why_not[0] != '\0') report.say_why_not(state.why_not.data());
  // A step may be cut into several graphs before its first attention, so do not give up at once.
  constexpr int graphs_to_wait = 50;
  if (++state.graphs == graphs_to_wait) report.say_why_not(likely_cause());
}

void takes_nothing(const char* cause, const char* detail) noexcept {
  Line line;
  std::snprintf(line.data(), line.size(), "%s%s", cause, detail);
  Report().say_why_not(line.data());
}

}  // namespace kvattn::ggml::report
