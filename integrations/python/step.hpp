// A step of a ModelCache, as Python holds it.
#pragma once

#include <map>
#include <memory>

#include "requests.hpp"
#include "shared_cache.hpp"

namespace kvattn::python {

/// It keeps its cache and its requests' tensors alive, and so is made and destroyed with the GIL.
/// Any thread may use it, or drop it.
class SharedStep {
 public:
  SharedStep(nb::handle cache, Requests requests, std::span<const std::int32_t> ids);
  SharedStep(const SharedStep&) = delete;
  SharedStep& operator=(const SharedStep&) = delete;
  ~SharedStep() { undo(); }

  const Shape& shape(Index layer) const { return model_.shape(layer); }
  const Requests& requests() const { return requests_; }

  /// Returns `use(step)`, with the cache locked and without the GIL.
  template <class Use>
  auto locked(Use use) {
    const Locks locks(&model_, Access::write);
    return use(step_);
  }

  /// Python gets a copy of a state, which `commit` writes back. An array may outlive the step, and
  /// the cache's own memory is then another sequence's.
  struct State {
    std::shared_ptr<std::byte> bytes;
    std::size_t size = 0;
  };
  State state(Index layer, Index sequence);

  void append_index(Index layer, nb::handle key_object);
  void commit();
  void undo();

 private:
  nb::object cache_;
  SharedModel& model_;
  Requests requests_;
  Step step_;
  std::map<std::pair<Index, Index>, State> states_;  // by layer and sequence; the lock guards it
};

/// A layer's index keys within a step. It holds no view of them, as that could outlive the step.
struct StepIndex {
  nb::object step;
  Index layer;

  /// Returns `use(view)`, as `SharedStep::locked` does.
  template <class Use>
  auto locked(Use use) const {
    return nb::cast<SharedStep&>(step).locked([&](Step& open) { return use(open.index(layer)); });
  }
};

}  // namespace kvattn::python
