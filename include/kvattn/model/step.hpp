// A step of a whole model, which changes all layers or none.
#pragma once

#include <kvattn/model/open_step.hpp>

namespace kvattn::inline KVATTN_ABI {

class ModelCache;

/// It comes from `ModelCache::begin`, and must not outlive its cache. Until `commit`, the cache's
/// sequences are as they were. A call that throws has changed nothing, and may be tried again.
class Step {
 public:
  /// Stores the new keys and values of a layer, and attends for as many queries, as
  /// `append_and_attend` does. A layer that reads another's passes `{}` for both.
  void attend(Index layer, const ConstRows& keys, const ConstRows& values, const ConstRows& queries,
              const Rows& outputs, const Options& options = {}, detail::ExecutorRef executor = {}) {
    open().attend(layer, {open().batch(), keys, values, queries, outputs, options, executor});
  }

  template <Executor E>
  void attend(Index layer, const ConstRows& keys, const ConstRows& values, const ConstRows& queries,
              const Rows& outputs, E&& executor) {
    attend(layer, keys, values, queries, outputs, {}, executor);
  }

  /// The same with this layer's own biases, selections and so on. The requests have the step's
  /// sequences, queries and parents; but a reader may take only the last queries of each.
  void attend_with(detail::Batch batch, Index layer, const ConstRows& keys, const ConstRows& values,
                   const ConstRows& queries, const Rows& outputs, const Options& options = {},
                   detail::ExecutorRef executor = {}) {
    open().attend(layer, {batch, keys, values, queries, outputs, options, executor});
  }

  /// In place of `attend`, for a layer whose outputs are not needed.
  void append(Index layer, const ConstRows& keys, const ConstRows& values = {},
              detail::ExecutorRef executor = {}) {
    open().append(layer, keys, values, executor);
  }

  /// Stores a layer's new index keys, as [keys][1][dim]. With a pool, each request has those that
  /// its tokens finish, and a step that finishes none need not call it.
  void append_index(Index layer, const ConstRows& keys, detail::ExecutorRef executor = {}) {
    open().append_index(layer, keys, executor);
  }

  /// A layer's index keys with the new ones, for `select_keys`. It is valid until the step ends.
  CacheView index(Index layer) const { return open().index(layer); }

  /// A recurrent layer's state, to update in place until the step ends. It starts as the
  /// sequence's, or as zeros if that is empty, and is aligned to 64 bytes.
  std::span<std::byte> state(Index layer, Index sequence) { return open().state(layer, sequence); }

  /// As `ModelCache::keep`, among the step's own tokens, once all layers have them. The caller
  /// leaves the states as they are after the tokens that stay.
  void keep(Index sequence, Index first, detail::List<Index> positions) {
    open().keep(sequence, first, positions);
  }

  /// Throws ArgumentError unless each layer has had its tokens, or each sequence its state.
  void commit() {
    open().commit();
    own_ = {};
  }

  /// Ends the step without a commit, as the destructor does.
  void undo() { own_ = {}; }

  bool is_open() const { return own_.object != nullptr; }

 private:
  friend ModelCache;

  Step(detail::ModelSequences& model, detail::Batch batch, detail::TokenIds ids)
      : own_({detail::allocating([&] { return new detail::OpenStep(model, batch, ids); })}) {}

  detail::OpenStep& open() const {
    if (!is_open()) detail::fail({"the step has ended; begin another"});
    return *own_.object;
  }

  detail::Boxed<detail::OpenStep> own_;
};

}  // namespace kvattn::inline KVATTN_ABI
