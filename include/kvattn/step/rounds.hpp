// Cuts a step into rounds, each of which stores some tokens and answers some queries.
//
// A tail holds only the last tiles, so a long step must attend before it has stored all its tokens.
// Each round stores as many as its first query's near past allows, and at least all that this query
// sees. Where a request is cut depends on that request alone.
#pragma once

#include <kvattn/attention/attend.hpp>
#include <kvattn/step/reach.hpp>
#include <kvattn/view/tails.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// It keeps its memory from one step to the next.
class Rounds {
 public:
  /// Checks a step whose tokens are not written yet. Throws as `Plan::prepare` does.
  void check(const CacheView& view, Batch batch, const ConstRows& queries, const Rows& outputs,
             const Options& options, Stage stage) {
    plan_.check(view, batch, queries, outputs, options, stage);
    parts_.zero(std::ssize(batch));
    steps_.reset(std::ssize(batch));
    Index saved_bytes = 0;
    for (CheckedRequest& request : requests()) {
      const Index start = request.sequence.extent.length - request.queries;
      const bool is_long = has_tails(view) && request.queries > tile_tokens;
      const float masking =
          is_long && request.has_bias() ? masking_without_own_key(request, start) : 0;
      steps_.add({start, request.visibility.keys.end, is_long ? saved_bytes : -1, masking});
      if (is_long) saved_bytes += exact_bytes(view);
      request.due = {};
      const bool sees_all = request.visibility.lookahead >= request.queries &&
                            !request.has_bias() && !request.has_selection();
      if (has_tails(view) && !sees_all) read_as_in_decoding(view, request, start);
    }
    saved_.reset(saved_bytes);
  }

  /// An append frees nothing that its own queries see, unless they were put at earlier positions.
  /// Throws if a request sees some of the tokens that will be `freed`.
  void check_still_held(const CacheView& view, Index number, Range freed) const {
    const CheckedRequest& request = requests()[to_size(number)];
    SequenceMap sequence = request.sequence;
    sequence.extent.freed = freed;
    if (request.has_selection()) {
      checked_selection(request.selection, view, sequence, request.queries, request.visibility);
      return;
    }
    const VisibleKeys visible = request.visibility.to_any({0, request.queries});
    check_held(view, sequence, visible.kept);
    check_held(view, sequence, visible.recent);
  }

  /// Takes all rounds, once the sequences are longer. `write(parts)` stores that range of each
  /// request's tokens. Only the executor can throw, or the system refuse a workspace; the long
  /// requests then get their exact tokens back.
  template <class Write>
  void run(const CacheView& view, ExecutorRef executor, Write write) {
    start(view);
    struct Restore {
      Rounds* rounds;
      const CacheView& view;
      ~Restore() {
        if (rounds != nullptr) rounds->restore(view);
      }
    } unfinished{this, view};
    while (next(view, executor.threads())) {
      write(parts_.span());
      run_plan(plan_, executor);
    }
    unfinished.rounds = nullptr;
  }

 private:
  struct Step {
    Index start;    // the sequence's length before it
    Index end_key;  // of those that its request may see
    Index saved;    // where its exact tokens are in `saved_`; -1 if it takes one short round
    float masking;  // for `reach_of`
  };

  std::span<CheckedRequest> requests() const {
    return {plan_.problem_.requests.data(), to_size(plan_.problem_.requests.size())};
  }

  template <class Visit>
  void for_long_steps(Visit visit) const {
    for (Index i = 0; i < steps_.size(); ++i) {
      if (steps_[i].saved >= 0) visit(requests()[to_size(i)].sequence, steps_[i]);
    }
  }

  void start(const CacheView& view) {
    for (CheckedRequest& request : requests()) {
      request.sequence = find_sequence(view, request.sequence.id);
    }
    for_long_steps([&](const SequenceMap& sequence, const Step& step) {
      copy_exact_tokens(view, &saved_[step.saved], sequence.exact, step.start, *sequence.history);
    });
  }

  void restore(const CacheView& view) {
    for_long_steps([&](const SequenceMap& sequence, const Step& step) {
      copy_exact_tokens(view, sequence.exact, &saved_[step.saved], step.start, *sequence.history);
    });
  }

  /// Chooses and plans the next round. Returns whether there is one.
  bool next(const CacheView& view, int threads) {
    bool has_work = false;
    for (Index i = 0; i < steps_.size(); ++i) {
      CheckedRequest& request = requests()[to_size(i)];
      advance(view, request, steps_[i], parts_[i]);
      has_work = has_work || !request.due.empty();
    }
    if (has_work) plan_.schedule(view, threads);
    return has_work;
  }

  static void advance(const CacheView& view, CheckedRequest& request, const Step& step,
                      Range& part) {
    const Index first = request.due.end;
    const Index end = step.start + request.queries;
    Index length = end;
    Index answered = request.queries;
    if (step.saved >= 0 && request.own_token && first < request.queries) {
      request.sequence.extent.length = end;
      request.visibility.keys.end = step.end_key;
      const auto reach = [&](Index query, Index stored) {
        return reach_of(request, query, stored, view.keys.heads, step.masking);
      };
      // The tails let go of a tile only when the length reaches the next multiple of 64.
      const Index seen = lesser(request.length_seen_by(first), request.most_keys_seen);
      const Index spare = round_down(seen, tile_tokens) + tile_tokens;
      const Index least = greater(spare, greater(step.start + part.end, step.start + first + 1));
      length = lesser(end, reach(first, least) | (tile_tokens - 1));
      answered = length == end ? request.queries : first + 1;
      const Index with_own_token = lesser(request.queries, length - step.start);
      while (answered < with_own_token && reach(answered, length) == length) ++answered;
    }
    part = {part.end, length - step.start};
    request.due = {first, answered};
    request.sequence.extent.length = length;
    request.visibility.keys.end = lesser(step.end_key, length);
  }

  Plan plan_;
  Buffer<Step> steps_;
  Buffer<Range> parts_;
  Buffer<std::byte> saved_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
