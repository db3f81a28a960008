// The work of a step in each layer: storing tokens, attending, and handing out states.
#pragma once

#include <kvattn/model/kept_tokens.hpp>
#include <kvattn/model/step_room.hpp>
#include <kvattn/step/rounds.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The arguments of one layer's attention.
struct LayerCall {
  Batch batch;
  const ConstRows& keys;
  const ConstRows& values;
  const ConstRows& queries;
  const Rows& outputs;
  const Options& options;
  ExecutorRef executor;
};

class OpenStep {
 public:
  OpenStep(ModelSequences& model, Batch batch, TokenIds ids)
      : room_(model, batch, ids),
        tokens_(std::ssize(ids)),
        table_size_(static_cast<Index>(std::bit_ceil(2 * batch.size() + 1))) {
    copy_requests(batch);
    is_stored_.zero(memory().layers());
    has_state_.zero(memory().has_states() ? memory().layers() * std::ssize(batch) : 0);
    parts_.zero(std::ssize(batch));
    tables_.zero(memory().count_kinds() * table_size_);
    for (Index k = 0; k < memory().count_kinds(); ++k) {
      for (const StepRoom::Work& work : room_.work()) {
        KindTokens& tokens = work.after->kind(k);
        const std::size_t bucket = NamedSequences{{}, table(k)}.bucket_of(tokens.id);
        tables_[k * table_size_ + static_cast<Index>(bucket)] = &tokens;
      }
    }
  }

  Batch batch() const { return requests_.span(); }

  void append(Index layer, const ConstRows& keys, const ConstRows& values, ExecutorRef executor) {
    const CacheView view = view_for_storing(layer);
    const Writer writer(view, keys, values, tokens_, executor);
    writer.write(view, batch());
    finish_storing(layer, view, writer, keys, values);
  }

  void append_index(Index layer, const ConstRows& keys, ExecutorRef executor) {
    const Index own = memory().index_layer(layer);
    if (is_stored_[own]) fail({"layer ", layer, " has stored this step's index keys already"});
    const CacheView view = memory().view(own, table(memory().layer(own).kind));
    const Index pool = view.owner.pool;
    index_requests_.reset(requests_.size());
    for (std::size_t i = 0; const StepRoom::Work& work : room_.work()) {
      index_requests_.add(
          {batch()[i++].sequence, work.after->length / pool - work.before->length / pool});
    }
    const ConstRows none;
    Writer(view, keys, none, count_rows(index_requests_.span()), executor)
        .write(view, index_requests_.span());
    is_stored_[own] = true;
  }

  CacheView index(Index layer) const {
    const Index own = memory().index_layer(layer);
    if (lacks_keys(own)) {
      fail({"layer ", layer, " has not stored this step's index keys; call append_index first"});
    }
    return memory().view(own, table(memory().layer(own).kind));
  }

  void attend(Index layer, const LayerCall& call) {
    if (memory().given_layer(layer).owner >= 0) {
      attend_as_reader(layer, call);
    } else {
      attend_as_owner(layer, call);
    }
    for (std::size_t i = 0; i < call.batch.size(); ++i) {
      const Request& request = call.batch[i];
      const bool is_causal = request.causal.value_or(call.options.causal) ||
                             !request.parents.empty() || call.options.lookahead == 0;
      if (!is_causal && request.queries > 1) room_.work()[i].looks_ahead = true;
    }
  }

  std::span<std::byte> state(Index layer, Index id) {
    if (memory().given_layer(layer).state_bytes == 0) {
      fail({"layer ", layer, " has no state; make it with state_spec"});
    }
    const Index number = room_.find(id);
    if (requests_[number].queries == 0) {
      fail({"sequence ", id, " has no new token in this step, so its state cannot change"});
    }
    const StepRoom::Work& work = room_.work()[to_size(number)];
    const std::span<std::byte> own = memory().state(layer, *work.after);
    if (std::exchange(has_state_[number * memory().layers() + layer], true)) return own;
    if (work.before->states == no_piece) {
      std::memset(own.data(), 0, own.size());
    } else {
      std::memcpy(own.data(), memory().state(layer, *work.before).data(), own.size());
    }
    return own;
  }

  void keep(Index id, Index first, List<Index> positions) {
    const Index number = room_.find(id);
    const StepRoom::Work& work = room_.work()[to_size(number)];
    check_range("the first token that a step's keep may drop", first, work.before->length,
                work.after->length);
    const Edit edit = Edit::keeping(work.after->length, first, positions);
    if (memory().has_states() && edit.length == 0) {
      fail({"cannot keep no token of sequence ", id, ", as it has states; undo the step"});
    }
    if (edit.moves_tokens()) memory().check_movable(id);
    check_all_stored("keep tokens");
    room_.edit(number, id, edit);
    is_edited_ = true;
  }

  void commit() {
    check_all_stored("commit the step");
    for (Index i = 0; i < has_state_.size(); ++i) {
      const Index layer = i % memory().layers();
      const Request& request = requests_[i / memory().layers()];
      if (has_state_[i] || request.queries == 0 || memory().layer(layer).state_bytes == 0) continue;
      fail({"cannot commit the step; sequence ", request.sequence,
            " has not had its state in layer ", layer});
    }
    room_.commit(batch());
  }

 private:
  const ModelMemory& memory() const { return room_.memory(); }

  std::span<NamedSequence* const> table(Index kind) const {
    return tables_.span().subspan(to_size(kind * table_size_), to_size(table_size_));
  }

  /// With their trees, which `commit` and `keep` depend on.
  void copy_requests(Batch batch) {
    requests_.assign(batch);
    Index nodes = 0;
    for (const Request& request : batch) nodes += std::ssize(request.parents);
    parents_.reset(nodes);
    for (Request& request : std::span(requests_.data(), batch.size())) {
      const Index* const first = parents_.data() + parents_.size();
      for (const Index parent : request.parents) parents_.add(parent);
      request.parents = {first, request.parents.size()};
    }
  }

  /// Whether a layer is yet to store some. A step may finish no pool.
  bool lacks_keys(Index layer) const {
    if (is_stored_[layer] || !memory().layer(layer).page) return false;
    const Index pool = memory().kind(memory().layer(layer).kind).pool;
    return std::any_of(room_.work().begin(), room_.work().end(), [&](const StepRoom::Work& work) {
      return work.after->length / pool > work.before->length / pool;
    });
  }

  void check_all_stored(const char* what) const {
    for (Index layer = 0; layer < memory().layers(); ++layer) {
      if (!lacks_keys(layer)) continue;
      const Index indexed = memory().layer(layer).indexed;
      fail({"cannot ", what, "; layer ", indexed < 0 ? layer : indexed, " has not stored the new ",
            indexed < 0 ? "tokens" : "index keys"});
    }
  }

  /// Returns whether the requests have the step's numbers of queries, as a reader's need not.
  bool check_same(Batch given, bool may_have_fewer) const {
    if (std::ssize(given) != requests_.size()) {
      fail({"the layer has ", given.size(), " requests, and the step ", requests_.size()});
    }
    bool has_all = true;
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Request& own = requests_[static_cast<Index>(i)];
      const bool has_fewer =
          may_have_fewer && given[i].queries < own.queries && own.parents.empty();
      has_all = has_all && !has_fewer;
      if (given[i].sequence == own.sequence && (given[i].queries == own.queries || has_fewer) &&
          std::equal(own.parents.begin(), own.parents.end(), given[i].parents.begin(),
                     given[i].parents.end())) {
        continue;
      }
      fail({"request ", i, " must have the sequence, the queries and the parents that the step ",
            "began with: sequence ", own.sequence, " and ", own.queries, " queries"});
    }
    return has_all;
  }

  CacheView view_for_storing(Index layer) const {
    const LayerPlace& own = memory().given_layer(layer);
    if (!own.page) {
      fail({"layer ", layer, " stores no keys; it ",
            own.owner < 0 ? "has a state" : "reads another's"});
    }
    if (is_stored_[layer]) fail({"layer ", layer, " has stored this step's tokens already"});
    return memory().view(layer, table(own.kind));
  }

  void attend_as_owner(Index layer, const LayerCall& call) {
    const CacheView view = view_for_storing(layer);
    check_same(call.batch, /*may_have_fewer=*/false);
    const Writer writer(view, call.keys, call.values, tokens_, call.executor);
    const Loan<Rounds> rounds;
    rounds->check(view, call.batch, call.queries, call.outputs, call.options, Stage::lengthened);
    rounds->run(view, call.executor,
                [&](std::span<const Range> parts) { writer.write(view, batch(), {}, parts); });
    finish_storing(layer, view, writer, call.keys, call.values);
  }

  void finish_storing(Index layer, const CacheView& view, const Writer& writer,
                      const ConstRows& keys, const ConstRows& values) {
    const LayerPlace& own = memory().layer(layer);
    for (const StepRoom::Checkpoint& checkpoint : room_.checkpoints()) {
      if (!has_exact_tokens(view)) break;
      const LoneSequence alone(checkpoint.entry->kind(own.kind));
      const Index start = room_.work()[to_size(checkpoint.request)].before->length;
      parts_[checkpoint.request] = {0, checkpoint.entry->length - start};
      writer.write_exact(memory().view(layer, alone.buckets()), batch(), start, parts_.span());
      parts_[checkpoint.request] = {};
    }
    if (keeps_tokens(layer)) kept_tokens(layer, view).fill(keys, values);
    is_stored_[layer] = true;
  }

  bool keeps_tokens(Index layer) const {
    return room_.kept() != nullptr && memory().layer(layer).kept_bytes > 0;
  }

  KeptTokens kept_tokens(Index layer, const CacheView& view) const {
    return {memory(), layer, view, room_.kept(), tokens_};
  }

  /// The owner's tails have only the end of a long request. So they are put back to its start, and
  /// written again, round by round.
  void attend_as_reader(Index layer, const LayerCall& call) {
    const Index owner = memory().layer(layer).owner;
    if (!is_left_out(call.keys) || !is_left_out(call.values)) {
      fail({"layer ", layer, " reads the keys and values of layer ", owner, "; pass {} for both"});
    }
    if (!is_stored_[owner] || is_edited_) {
      fail({"layer ", layer, " must attend after layer ", owner,
            " has stored the new tokens, and before keep"});
    }
    const Index kind = memory().layer(owner).kind;
    const CacheView view = memory().view(owner, table(kind));
    if (!check_same(call.batch, /*may_have_fewer=*/true)) {
      return attend_view(view, call.batch, call.queries, call.outputs, call.options, call.executor);
    }
    const Loan<Rounds> rounds;
    rounds->check(view, call.batch, call.queries, call.outputs, call.options, Stage::lengthened);
    if (!keeps_tokens(owner)) {
      return rounds->run(view, call.executor, [](std::span<const Range>) {});
    }
    const KeptTokens kept = kept_tokens(owner, view);
    const ConstRows keys = kept.keys();
    const ConstRows values = kept.values();
    const Writer writer(view, keys, values, tokens_, call.executor);
    is_stored_[owner] = false;  // if the executor throws, the owner must store its tokens again
    for (const StepRoom::Work& work : room_.work()) {
      if (work.after->length - work.before->length <= tile_tokens) continue;
      memory().copy_tail(owner, work.before->kind(kind),
                         work.after->kind(kind).exact + view.owner.exact_offset);
    }
    rounds->run(view, call.executor, [&](std::span<const Range> parts) {
      writer.write_exact(view, batch(), {}, parts);
    });
    is_stored_[owner] = true;
  }

  StepRoom room_;
  Index tokens_;
  Buffer<Request> requests_;
  Buffer<Request> index_requests_;  // with the keys that each finishes in some layer
  Buffer<Index> parents_;
  Index table_size_;
  Buffer<NamedSequence*> tables_;  // the buckets of each kind
  Buffer<bool> is_stored_;         // by layer
  Buffer<bool> has_state_;         // [request][layer]
  Buffer<Range> parts_;            // empty between calls
  bool is_edited_ = false;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
