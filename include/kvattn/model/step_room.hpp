// The bookkeeping of a step: the room that it takes, its checkpoints, and its commit.
//
// A step works on a copy of each sequence's entry, so to undo it is to drop those. The copy writes
// into the original's last page and tail where that harms none of the original's tokens.
#pragma once

#include <kvattn/model/step_demand.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class StepRoom {
 public:
  /// A request's sequence, before the step and as it will be.
  struct Work {
    Entry* before;
    OwnedEntry after;
    bool looks_ahead = false;  // some query has seen a later token
  };

  /// A checkpoint within a request's tokens. Its tails get those of the step as each layer stores
  /// them.
  struct Checkpoint {
    Index request;
    OwnedEntry entry;
    bool is_parting;
  };

  /// Throws ArgumentError or CapacityError, and every live sequence is then as it was.
  StepRoom(ModelSequences& model, Batch batch, TokenIds ids) : model_(model) {
    check_step(batch, ids);
    entries().check_fits(step_demand(model, batch, Holding::strong),
                         {"begin a step of ", ids.size(), " tokens"});
    const Index start_time = entries().clock();
    work_.reserve(batch.size());
    for_requests(batch, ids, [&](Index, const Request& request, TokenIds own) {
      save_start(model.find(request.sequence), chain_of(request, own));
    });
    entries().make_room([&] { return step_demand(model, batch, Holding::all); });
    for_requests(batch, ids,
                 [&](Index, const Request& request, TokenIds own) { add_work(request, own); });
    kept_.emplace(entries(), kept_bytes_of(memory(), batch));
    for_requests(batch, ids, [&](Index number, const Request& request, TokenIds own) {
      add_checkpoints(number, chain_of(request, own), start_time);
    });
    for (Index number = 0; const Work& each : work_) each.before->request = number++;
  }
  StepRoom(const StepRoom&) = delete;
  StepRoom& operator=(const StepRoom&) = delete;

  ~StepRoom() {
    for (const Work& each : work_) each.before->request = -1;
  }

  const ModelMemory& memory() const { return model_.memory(); }
  std::span<Work> work() { return work_; }
  std::span<const Work> work() const { return work_; }
  std::span<const Checkpoint> checkpoints() const { return checkpoints_; }
  /// As `kept_bytes_of` counts it; null if that is nothing.
  std::byte* kept() const { return kept_->memory.data(); }

  /// The number of a sequence's request.
  Index find(Index id) const {
    const Entry& entry = model_.find(id);
    if (entry.request < 0 || entry.request >= std::ssize(work_) ||
        work_[to_size(entry.request)].before != &entry) {
      fail({"sequence ", id, " is not in this step"});
    }
    return entry.request;
  }

  /// For an edit of some of a request's own tokens, once all layers have those.
  void edit(Index number, Index id, const Edit& edit) {
    Work& own = work_[to_size(number)];
    if (edit.moves_tokens()) {
      EntryEdit(entries(), *own.after, id, edit, /*is_in_step=*/true).apply(entries(), *own.after);
    } else {
      truncate_entry(entries(), *own.after, edit.length);
    }
    drop_checkpoints(number, edit.first);
  }

  /// It cannot fail.
  void commit(Batch batch) {
    for (Index number = 0; number < std::ssize(work_); ++number) hide_lookahead(number);
    for (Checkpoint& checkpoint : checkpoints_) {
      checkpoint.entry->is_written = true;
      Entry* const saved = entries().save(std::move(checkpoint.entry));
      Entry& sequence = *work_[to_size(checkpoint.request)].after;
      if (checkpoint.is_parting) entries().part_at(sequence, saved);
    }
    for (std::size_t i = 0; i < work_.size(); ++i) {
      Entry& entry = *work_[i].after;
      const Index start = work_[i].before->length;
      model_.replace(batch[i].sequence, std::move(work_[i].after));
      entry.is_written = true;
      memory().mend_own_tails(entry);
      entries().expire(entry, batch[i].parents.empty() ? largest_size : start);
      entries().touch(entry.source);
    }
    work_.clear();
  }

 private:
  /// Memory that counts against the budget while it lives.
  struct Counted {
    Entries& entries;
    Memory memory;

    Counted(Entries& owner, Index bytes)
        : entries(owner), memory(bytes > 0 ? Memory(bytes, Paging::small) : Memory()) {
      entries.count_bytes(bytes);
    }
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() { entries.count_bytes(-memory.bytes()); }
  };

  Entries& entries() { return model_.entries(); }

  template <class Visit>
  static void for_requests(Batch batch, TokenIds ids, Visit visit) {
    for (Index number = 0; const Request& request : batch) {
      visit(number++, request, ids.first(to_size(request.queries)));
      ids = ids.subspan(to_size(request.queries));
    }
  }

  /// Those of a request's ids that continue its text: all of them, or a tree's first path.
  static TokenIds chain_of(const Request& request, TokenIds ids) {
    if (request.parents.empty()) return ids;
    std::size_t count = 0;
    while (count < ids.size() && request.parents[count] + 1 == static_cast<Index>(count)) ++count;
    return ids.first(count);
  }

  /// A state can be saved only between steps, so the start stands in for a stop within this one.
  void save_start(Entry& entry, TokenIds next) {
    const WantedCheckpoints wanted = model_.wanted_checkpoints(entry, next);
    entries().part_at(entry, wanted.served_parting());
    if (!wanted.stops().empty()) {
      const WantedCheckpoints::Stop first = wanted.stops().front();
      const bool is_due = first.length == entry.length || memory().has_states();
      Entry* const saved = is_due ? entries().save(entries().copy(entry)) : nullptr;
      if (first.is_parting) entries().part_at(entry, saved);
    }
    entries().touch(entry.source);
  }

  void add_work(const Request& request, TokenIds ids) {
    Entry& before = model_.find(request.sequence);
    ModelMemory& pools = entries().memory();
    copies_.reset(pools.count_kinds());
    for (Index k = 0; k < pools.count_kinds(); ++k) {
      copies_.add(StepCopies::of(pools, k, before.kind(k), request.queries, Holding::all));
    }
    Entry& entry =
        *work_.emplace_back(Work{&before, entries().copy(before, request.queries)}).after;
    entry.is_written = false;
    for (Index k = 0; k < pools.count_kinds(); ++k) {
      KindTokens& tokens = entry.kind(k);
      tokens.id = request.sequence;
      if (copies_[k].tail) pools.replace_tail(k, tokens, before.kind(k));
      if (copies_[k].last_page) pools.lists(k).replace_last_page(tokens, pools.page_copier(k));
      pools.lists(k).lengthen(tokens, request.queries);
      if (request.queries > 0) tokens.tail_length = tokens.extent.length;
    }
    if (pools.has_states() && request.queries > 0) {
      PageCounts& counts = pools.states().counts();
      const Page old = std::exchange(entry.states, counts.take());
      if (old != no_piece) counts.let_go(old);
    }
    entry.length += request.queries;
    if (before.offered() == before.length) offer(entry, request, ids);
    if (request.queries > 1) entry.marks.reserve(entry.marks.size() + 1);  // see `hide_lookahead`
    entries().recount(entry);
  }

  void offer(Entry& entry, const Request& request, TokenIds ids) {
    const Index start = entry.offered();
    const TokenIds chain = chain_of(request, ids);
    const Index allowed = entry.all_marks().first_private() - start;
    entries().offer_more(entry, chain.first(to_size(lesser(std::ssize(chain), allowed))));
    if (chain.size() == ids.size() || entry.all_marks().overlap({start, entry.length})) return;
    entry.draft.start = start;
    entry.draft.nodes.reset(request.queries);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      entry.draft.nodes.add({ids[i], request.parents[i]});
    }
  }

  /// Checkpoints evict only what was not used since `start_time`, and are left out without room.
  void add_checkpoints(Index number, TokenIds next, Index start_time) {
    const Work& own = work_[to_size(number)];
    if (next.size() < 2 || memory().has_states()) return;
    const WantedCheckpoints wanted = model_.wanted_checkpoints(*own.before, next);
    for (const WantedCheckpoints::Stop stop : wanted.stops()) {
      if (stop.length == own.before->length || has_checkpoint(own.after->place.cut(stop.length))) {
        continue;
      }
      const Demand demand = memory().demand(own.after->bytes);
      for (Index k = 0; k < memory().count_kinds(); ++k) {
        demand.tails(k) = memory().kind(k).has_tails() ? 1 : 0;
      }
      if (!entries().fits(demand) || !entries().make_room(demand, start_time)) return;
      checkpoints_.push_back({number, make_checkpoint(own, stop.length), stop.is_parting});
    }
  }

  bool has_checkpoint(const IdPlace& place) const {
    return std::any_of(checkpoints_.begin(), checkpoints_.end(), [&](const Checkpoint& each) {
      return each.entry->place.path == place.path && each.entry->length == place.length;
    });
  }

  OwnedEntry make_checkpoint(const Work& own, Index length) {
    OwnedEntry entry = entries().copy(*own.after);
    entry->is_written = false;
    entries().cut(*entry, length);
    entries().expire(*entry);
    for (Index k = 0; k < memory().count_kinds(); ++k) {
      KindTokens& tokens = entry->kind(k);
      tokens.id = own.after->kind(k).id;
      if (tokens.tail != no_piece) entries().memory().replace_tail(k, tokens, own.before->kind(k));
    }
    return entry;
  }

  void drop_checkpoints(Index number, Index longest) {
    std::erase_if(checkpoints_, [&](const Checkpoint& each) {
      return each.request == number && each.entry->length > longest;
    });
  }

  /// The keys of tokens that saw later ones depend on those. Unless the caller has marked some of
  /// the step's tokens, and so knows that, none of them is offered.
  void hide_lookahead(Index number) {
    const Work& own = work_[to_size(number)];
    Entry& entry = *own.after;
    const Range tokens{own.before->length, entry.length};
    if (!own.looks_ahead || tokens.empty() || entry.all_marks().overlap(tokens)) return;
    entry.marks.insert(entry.all_marks().count_before(tokens.first), {tokens.first, tokens.end});
    entries().offer_at_most(entry, tokens.first);
    drop_checkpoints(number, tokens.first);
  }

  ModelSequences& model_;
  std::vector<Work> work_;
  std::vector<Checkpoint> checkpoints_;
  std::optional<Counted> kept_;
  Buffer<StepCopies> copies_;  // of the request that is being added, by kind
};

}  // namespace kvattn::detail::inline KVATTN_ABI
