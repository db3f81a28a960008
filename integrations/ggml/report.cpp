#include "report.hpp"

#include <kvattn/kvattn.hpp>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <span>
#include <string_view>
#include <utility>

namespace kvattn::ggml::report {
namespace {

using Line = std::array<char, 400>;

/// What a line says of a node. A model has few kinds.
struct Kind {
  std::int64_t query_heads;
  std::int64_t heads;
  std::int64_t key_dim;
  std::int64_t value_dim = 0;
  const char* key_type;
  const char* value_type = nullptr;  // an indexer has none

  Kind(const Host& host, const Node& node)
      : query_heads(node.queries->ne[2]),
        heads(node.keys->ne[2]),
        key_dim(node.keys->ne[0]),
        value_dim(node.values->ne[0]),
        key_type(host.type_name(node.keys->type)),
        value_type(host.type_name(node.values->type)) {}
  Kind(const Host& host, const IndexerNode& node)
      : query_heads(node.queries->ne[1]),
        heads(1),
        key_dim(node.keys->ne[0]),
        key_type(host.type_name(node.keys->type)) {}
  Kind() = default;
  bool operator==(const Kind&) const = default;

  Line text() const {
    Line line;
    if (value_type == nullptr) {
      std::snprintf(line.data(), line.size(), "%" PRId64 " heads, %s keys of %" PRId64, query_heads,
                    key_type, key_dim);
      return line;
    }
    std::snprintf(line.data(), line.size(),
                  "%" PRId64 " query / %" PRId64 " KV heads, %s keys of %" PRId64
                  ", %s values of %" PRId64,
                  query_heads, heads, key_type, key_dim, value_type, value_dim);
    return line;
  }
};

enum class Level { unread, quiet, summary, detail };

struct Counts {
  std::int64_t taken = 0;
  std::int64_t left = 0;
};

struct State {
  std::mutex mutex;
  Level level = Level::unread;
  std::int64_t graphs = 0;
  Counts attention;
  Counts indexers;
  bool said_why_none = false;
  bool said_why_not_all = false;
  bool said_none_seen = false;
  bool said_fallback = false;
  Line why_left = {};  // the first cause since the last graph was read

  /// The lines of detail that were said. A reason is known by its hash.
  std::array<std::pair<Kind, std::size_t>, 64> said = {};
  std::size_t said_count = 0;
};

/// Never destroyed, so that it serves until the process ends.
State& log_state() {
  alignas(State) static std::byte room[sizeof(State)];
  static State& state = *new (room) State;
  return state;
}

thread_local bool is_muted = false;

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
    std::fflush(stderr);  // Windows buffers it, unless it is a console
  }

  /// Whether to print a line of detail: once for each kind and reason. A taken node has no reason.
  bool is_new_detail(const Kind& kind, std::string_view reason) const {
    if (state.level < Level::detail || state.said_count == state.said.size()) return false;
    const std::pair entry(kind, std::hash<std::string_view>{}(reason));
    if (std::ranges::count(std::span(state.said).first(state.said_count), entry) > 0) return false;
    state.said[state.said_count++] = entry;
    return true;
  }

  /// Counts a node that is taken, and names it if it is the first or a new detail.
  void count_taken(Counts& counts, const char* what, const Kind& kind) const {
    const bool is_new = is_new_detail(kind, "");
    if (++counts.taken > 1 && !is_new) return;
    say(Level::summary, "kvattn: took over %s: %s, on %s kernels\n", what, kind.text().data(),
        isa());
    const std::string_view fallback = isa_fallback();
    if (fallback.empty() || std::exchange(state.said_fallback, true)) return;
    say(Level::summary, "kvattn: the matrix unit is not used: %.*s\n",
        static_cast<int>(fallback.size()), fallback.data());
  }

  void say_why_left(const char* cause) const {
    const bool took_some = state.attention.taken + state.indexers.taken > 0;
    if (std::exchange(took_some ? state.said_why_not_all : state.said_why_none, true)) return;
    say(Level::summary, "kvattn: %s: %s\n",
        took_some ? "left some attention to ggml" : "took over nothing", cause);
  }

  /// For a process whose graphs had no attention. An RPC server may be running it, with kvattn.
  void say_if_none_seen() const {
    if (state.attention.taken > 0 || state.said_why_none || state.said_why_not_all) return;
    if (std::exchange(state.said_none_seen, true)) return;
    say(Level::summary, "kvattn: %s\n",
        "has seen no attention in this process; layers on a GPU or an RPC server run theirs there");
  }

  State& state = log_state();

 private:
  std::scoped_lock<std::mutex> lock_{state.mutex};
};

/// Prints the totals at exit. Silent if the program ran no graph.
[[gnu::destructor]] void say_totals() {
  // A child of fork may have inherited the lock.
  if (!std::unique_lock(log_state().mutex, std::try_to_lock) || log_state().graphs == 0) return;
  const Report report;
  report.say_if_none_seen();
  report.say(Level::detail,
             "kvattn: took over %" PRId64 " nodes in all, and left %" PRId64 " to ggml\n",
             report.state.attention.taken + report.state.indexers.taken,
             report.state.attention.left + report.state.indexers.left);
}

}  // namespace

void taken(const Host& host, const Node& node, float sample_below) noexcept {
  if (is_muted) return;
  const Report report;
  report.count_taken(report.state.attention, "flash attention", Kind(host, node));
  if (report.state.attention.taken > 1 || sample_below == 0) return;
  report.say(Level::summary,
             "kvattn: samples values below %g of the weight, where it can; that costs accuracy\n",
             static_cast<double>(sample_below));
}

void left(const Host& host, const Node& node, const char* reason) noexcept {
  if (is_muted) return;
  const Report report;
  const Kind kind(host, node);
  ++report.state.attention.left;
  if (report.is_new_detail(kind, reason)) {
    report.say(Level::detail, "kvattn: left to ggml: %s: %s\n", kind.text().data(), reason);
  }
  Line& why = report.state.why_left;
  if (why[0] != '\0') return;
  std::snprintf(why.data(), why.size(), "%s (%s keys, %s values)", reason, kind.key_type,
                kind.value_type);
}

void flash_attention_is_off() noexcept {
  const Report report;
  Line& why = report.state.why_left;
  // Beside flash attention, a softmax over heads may well be something else.
  if (report.state.attention.taken > 0 || why[0] != '\0') return;
  std::snprintf(why.data(), why.size(), "%s",
                "flash attention is off; pass -fa on to llama.cpp, -fa to whisper.cpp, or "
                "flash_attn=True in Python");
}

void taken(const Host& host, const IndexerNode& node) noexcept {
  const Report report;
  report.count_taken(report.state.indexers, "the indexer", Kind(host, node));
}

void left(const Host& host, const IndexerNode& node, const char* reason) noexcept {
  const Report report;
  const Kind kind(host, node);
  const bool is_new = report.is_new_detail(kind, reason);
  if (++report.state.indexers.left > 1 && !is_new) return;
  report.say(Level::summary, "kvattn: left the indexer to ggml: %s: %s\n", kind.text().data(),
             reason);
}

void failed(const char* cause) noexcept {
  if (!is_muted) Report().say(Level::summary, "kvattn: attention failed: %s\n", cause);
}

void graph_is_read() noexcept {
  if (is_muted) return;
  const Report report;
  Line& why = report.state.why_left;
  if (why[0] != '\0') report.say_why_left(why.data());
  why[0] = '\0';
  // A step may be cut into several graphs before its first attention, so do not give up at once.
  constexpr int graphs_to_wait = 50;
  if (++report.state.graphs == graphs_to_wait) report.say_if_none_seen();
}

void takes_nothing(const char* cause, const char* detail) noexcept {
  Line line;
  std::snprintf(line.data(), line.size(), "%s%s", cause, detail);
  Report().say_why_left(line.data());
}

Muted::Muted() noexcept { is_muted = true; }
Muted::~Muted() { is_muted = false; }

}  // namespace kvattn::ggml::report
