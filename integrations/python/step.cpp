#include "step.hpp"

#include <cstring>
#include <new>

#include "attention_call.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

constexpr std::align_val_t state_alignment{64};

Step begin_locked(SharedModel& model, const Requests& requests, std::span<const std::int32_t> ids) {
  const Locks locks(&model, Access::write);
  return model.cache.begin(requests.all(), ids);
}

/// One layer's attention, as `attention_call` takes it.
struct InStep {
  SharedStep& step;
  nb::handle own_batch;  // null for the step's
  Index layer;
  std::optional<NewTokens> tokens;

  InStep(SharedStep& self, Index number, nb::handle keys, nb::handle values)
      : InStep(self, {}, number, keys, values) {}

  InStep(SharedStep& self, nb::handle batch, Index number, nb::handle keys, nb::handle values)
      : step(self), own_batch(batch), layer(number) {
    refuse_if_watched("attend in a step");
    if (!keys.is_none() || !values.is_none()) tokens.emplace(keys, values, step.shape(layer));
  }

  Requests requests(const Tensor& queries) const {
    if (own_batch.is_valid()) return {own_batch, queries};
    return step.requests().borrowed_for(queries);
  }

  Index value_dim() const { return step.shape(layer).value_dim; }

  std::vector<const Tensor*> inputs(const Requests& all) const {
    if (!tokens) return {};
    all.check_items(tokens->keys);
    return tokens->tensors();
  }

  void run(std::span<const Request> batch, const ConstRows& queries, const Rows& outputs,
           const Options& options, const Threads& threads) const {
    const ConstRows keys = tokens ? tokens->key_rows : ConstRows();
    const ConstRows values = tokens ? tokens->value_rows : ConstRows();
    step.locked([&](Step& open) {
      open.attend_with(batch, layer, keys, values, queries, outputs, options, threads);
    });
  }
};

void append_in_step(SharedStep& self, Index layer, nb::handle keys, nb::handle values) {
  refuse_if_watched("append in a step");
  const NewTokens tokens(keys, values, self.shape(layer));
  self.requests().check_items(tokens.keys);
  const Threads threads;
  self.locked([&](Step& step) { step.append(layer, tokens.key_rows, tokens.value_rows, threads); });
}

StepIndex index_in_step(nb::pointer_and_handle<SharedStep> self, Index layer) {
  StepIndex index{nb::borrow(self.h), layer};
  index.locked([](const CacheView& /*checked*/) {});
  return index;
}

auto state_array(SharedStep& self, Index layer, Index sequence) {
  refuse_if_traced("change a state");
  const SharedStep::State state = self.state(layer, sequence);
  const nb::capsule owner(new SharedStep::State(state), [](void* held) noexcept {
    delete static_cast<SharedStep::State*>(held);
  });
  return nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>(state.bytes.get(), {state.size}, owner);
}

void keep_in_step(SharedStep& self, Index sequence, Index first, nb::handle positions) {
  refuse_if_traced("change a ModelCache");
  const std::vector<Index> kept = copy_list<Index>("positions", positions);
  self.locked([&](Step& step) { step.keep(sequence, first, kept); });
}

}  // namespace

SharedStep::SharedStep(nb::handle cache, Requests requests, std::span<const std::int32_t> ids)
    : cache_(nb::borrow(cache)),
      model_(nb::cast<SharedModel&>(cache)),
      requests_(std::move(requests)),
      step_(begin_locked(model_, requests_, ids)) {}

SharedStep::State SharedStep::state(Index layer, Index sequence) {
  return locked([&](Step& step) {
    const std::span<const std::byte> own = step.state(layer, sequence);
    if (const auto found = states_.find({layer, sequence}); found != states_.end()) {
      return found->second;
    }
    const State copy{{static_cast<std::byte*>(::operator new(own.size(), state_alignment)),
                      [](std::byte* bytes) { ::operator delete(bytes, state_alignment); }},
                     own.size()};
    std::memcpy(copy.bytes.get(), own.data(), own.size());
    return states_[{layer, sequence}] = copy;
  });
}

void SharedStep::append_index(Index layer, nb::handle key_object) {
  refuse_if_watched("append in a step");
  const Index pool = model_.indexed(layer).pool;
  const Tensor keys("keys", key_object);
  const ConstRows rows = keys.rows();
  const bool is_batch = keys.is_batch();
  if (is_batch && keys.length(0) != std::ssize(requests_.all())) {
    keys.refuse_shape("[batch][1][key][dim] with an item for each of the step's sequences");
  }
  const Threads threads;
  locked([&](Step& step) {
    // The library checks only the sum of the items' keys.
    for (const Request& request : requests_.all()) {
      if (!is_batch || !step.is_open()) break;
      const Index finished =
          (model_.cache.length(request.sequence) % pool + request.queries) / pool;
      if (finished == keys.length(2)) continue;
      refuse("sequence ", request.sequence, " gets ", finished,
             " index keys, but each item of keys has ", keys.length(2),
             "; pass [key][1][dim] for requests of different sizes");
    }
    step.append_index(layer, rows, threads);
  });
}

void SharedStep::commit() {
  refuse_if_traced("change a ModelCache");
  locked([&](Step& step) {
    for (const auto& [place, copy] : states_) {
      std::memcpy(step.state(place.first, place.second).data(), copy.bytes.get(), copy.size);
    }
    step.commit();
    states_.clear();
  });
}

void SharedStep::undo() {
  locked([&](Step& step) {
    step.undo();
    states_.clear();
  });
}

void bind_step(nb::module_& module) {
  using namespace nb::literals;
  using Handle = nb::handle;
  nb::class_<StepIndex>(
      module, "StepIndex",
      "A layer's index keys, from Step.index. They can be scored while the step is open.",
      nb::is_final())
      .attr("__module__") = "kvattn";
  nb::class_<SharedStep> type(
      module, "Step",
      "A step of a whole model, from ModelCache.begin. Until `commit`, the cache's sequences are "
      "as they were. Leaving its `with` block, or dropping it, undoes a step that is not "
      "committed. Several steps may be open at once.",
      nb::is_final());
  type.attr("__module__") = "kvattn";
  with_attention_arguments([&](const auto&... rest) {
    type.def("attend", &attention_call<InStep, SharedStep&, Index, Handle, Handle>, "layer"_a,
             "keys"_a.none(), "values"_a.none(), rest...,
             "Stores a layer's new keys and values, and returns their queries' outputs, as "
             "append_and_attend does. A layer that reads another's passes None for both. Each "
             "call uses a request's `bias` and `weights.out` as they are at that time.");
    type.def("attend_with", &attention_call<InStep, SharedStep&, Handle, Index, Handle, Handle>,
             "batch"_a.none(), "layer"_a, "keys"_a.none(), "values"_a.none(), rest...,
             "As attend, with this layer's own biases, selections and so on. The requests have the "
             "step's sequences, queries and parents; but a reader may take only the last queries "
             "of each.");
  });
  type.def("append", append_in_step, "layer"_a, "keys"_a.none(), "values"_a = nb::none(),
           "In place of attend, for a layer whose outputs are not needed.")
      .def("append_index", &SharedStep::append_index, "layer"_a, "keys"_a.none(),
           "Stores a layer's new index keys, which have one head. With a pool, each request has "
           "those that its tokens finish, and a step that finishes none need not call it.")
      .def("index", index_in_step, "layer"_a,
           "A layer's index keys with the new ones, for select_keys and score_keys. Pass those the "
           "step's batch.")
      .def("state", state_array, "layer"_a, "sequence"_a,
           "A recurrent layer's state, as an array of bytes to update in place before `commit`. It "
           "starts as the sequence's, or as zeros if that is empty. Once the step has ended, the "
           "array is no part of the cache.")
      .def("keep", keep_in_step, "sequence"_a, "first"_a, "positions"_a,
           "As ModelCache.keep, among the step's own tokens, once all layers have them. Leave the "
           "states as they are after the tokens that stay.")
      .def("commit", &SharedStep::commit,
           "Makes the new tokens part of their sequences. Each layer must have had its tokens, or "
           "each sequence its state.")
      .def("undo", &SharedStep::undo, "Ends the step without a commit, if it is still open.")
      .def_prop_ro(
          "is_open",
          [](SharedStep& self) { return self.locked([](Step& step) { return step.is_open(); }); },
          "Whether it has been neither committed nor undone.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](SharedStep& self, const nb::args&) { self.undo(); });
  show_members(type);
}

}  // namespace kvattn::python
