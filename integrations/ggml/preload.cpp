// The library's one export, which a program calls in place of ggml's own.
#include <kvattn/kvattn.hpp>

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "report.hpp"
#include "takeover.hpp"

namespace kvattn::ggml {
namespace {

/// Borrows an idle `Takeover` for one call, or makes one if all are in use by other graphs.
class Lease {
 public:
  Lease() {
    const std::scoped_lock lock(mutex);
    if (idle != nullptr) {
      entry_ = std::exchange(idle, idle->next);
    } else {
      entry_ = new Entry;
    }
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::scoped_lock lock(mutex);
    entry_->next = std::exchange(idle, entry_);
  }

  Takeover* operator->() const { return &entry_->takeover; }

 private:
  struct Entry {
    Takeover takeover;
    Entry* next = nullptr;
  };

  // Nothing is ever freed, as a graph may run while the program ends.
  static inline std::mutex mutex;
  static inline Entry* idle = nullptr;

  Entry* entry_;
};

/// Why kvattn should not run in this process at all, or an empty text.
std::string why_disabled() try {
  default_prefetch();
  if (std::string_view(isa()) == "generic") return "kvattn has no vector kernels for this CPU";
  return "";
} catch (const Error& error) {
  const std::string message = error.what();
  return message.substr(message.find(' ') + 1);  // without its "kvattn: "
}

ggml_status compute(const void* caller, ggml_cgraph* graph, ggml_cplan* plan) {
  static const std::string& disabled = *new std::string(why_disabled());
  const Host& host = Host::of(caller, Takeover::run_node);
  if (host.graph_compute == nullptr) return GGML_STATUS_FAILED;
  if (!host.mismatch().empty()) {
    report::takes_nothing("this ggml is not understood: ", host.mismatch().c_str());
  } else if (!disabled.empty()) {
    report::takes_nothing(disabled.c_str(), "");
  } else if (!host.wants_reference(*plan)) {
    const Lease takeover;
    takeover->take(host, graph);
    return takeover->give_back(host.graph_compute(graph, plan));
  }
  return host.graph_compute(graph, plan);
}

}  // namespace
}  // namespace kvattn::ggml

ggml_status ggml_graph_compute(ggml_cgraph* cgraph, ggml_cplan* cplan) try {
  return kvattn::ggml::compute(__builtin_return_address(0), cgraph, cplan);
} catch (const std::bad_alloc&) {
  return GGML_STATUS_ALLOC_FAILED;
}
