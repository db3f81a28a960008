// Owns a model's entries, and keeps all that they hold within one budget.
//
// A call first asks whether it `fits` beside what cannot be evicted. Only then does it make room.
#pragma once

#include <kvattn/model/model_memory.hpp>
#include <kvattn/model/resuming.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Entries;

struct EntryHandle {
  Entries* owner = nullptr;
  Entry* entry = nullptr;

  Entry& operator*() const { return *entry; }
  Entry* operator->() const { return entry; }
  void release() const;
};

/// An entry that is not saved.
using OwnedEntry = Unique<EntryHandle>;

class Entries {
 public:
  Entries(List<LayerSpec> layers, Index budget, bool huge_pages)
      : memory_(layers, budget, huge_pages), budget_(budget) {
    saved_.older = saved_.newer = &saved_;
  }
  Entries(const Entries&) = delete;
  Entries& operator=(const Entries&) = delete;
  ~Entries() { evict_all(); }

  ModelMemory& memory() { return memory_; }
  const ModelMemory& memory() const { return memory_; }
  const PrefixIndex& index() const { return index_; }
  Index budget() const { return budget_; }
  Index count_saved() const { return count_saved_; }
  /// It rises with each use of a saved entry.
  Index clock() const { return clock_; }

  Index used_bytes() const {
    const auto used = [](const PiecePool& pool, Index) { return pool.counts().used(); };
    return memory_.bytes_of(used) + other_bytes();
  }

  /// What would be left if all saved entries were evicted.
  Index needed_bytes() const {
    const auto needed = [](const PiecePool& pool, Index) { return pool.counts().needed(); };
    return memory_.bytes_of(needed) + index_.needed_bytes() + needed_lists_;
  }

  bool fits(const Demand& demand) const {
    return needed_bytes() + memory_.bytes_of(demand) <= budget_;
  }

  /// Throws CapacityError unless it fits. The message starts with "cannot " and `what`.
  void check_fits(const Demand& demand, std::initializer_list<Piece> what) const {
    if (fits(demand)) return;
    fail<CapacityError>({"cannot ", join(what), "; that needs ", memory_.bytes_of(demand),
                         " bytes, and live sequences hold ", needed_bytes(), " of the ", budget_,
                         "; release some, or raise size.bytes"});
  }

  /// Evicts entries that were last used `before` some time, until the demand can be met. That may
  /// shrink as they go. Returns whether it can, and its pieces are then resident.
  template <std::invocable GetDemand>
  bool make_room(GetDemand get_demand, Index before = largest_size) {
    for (;;) {
      const Demand& demand = get_demand();
      const Index excess = used_bytes() + memory_.bytes_of(demand) - budget_;
      if (excess <= 0) {
        memory_.make_resident(demand, budget_ - other_bytes() - demand.other_bytes);
        return true;
      }
      if (count_saved_ == 0 || saved_.newer->last_use >= before) return false;
      evict(*saved_.newer, excess);
    }
  }

  bool make_room(const Demand& demand, Index before = largest_size) {
    return make_room([&]() -> const Demand& { return demand; }, before);
  }

  void evict_all() {
    while (count_saved_ > 0) destroy(*saved_.newer);
  }

  /// For memory that lies outside the entries, and cannot be evicted.
  void count_bytes(Index more) { needed_lists_ += more; }

  /// The calls that make an entry take no piece, and leave it to the caller to make room.
  OwnedEntry make_empty(Index scope) {
    OwnedEntry made = make_blank();
    index_.move(*made, index_.add_scope(scope));
    recount(*made);
    return made;
  }

  /// Its lists have room for so many `more` tokens.
  OwnedEntry copy(const Entry& from, Index more = 0) {
    OwnedEntry made = make_blank();
    made->marks.assign(from.marks.span());
    for (Index k = 0; k < memory_.count_kinds(); ++k) {
      made->kind(k).pages.reserve(from.kind(k).pages.size() + ceil_div(more, model_page_size));
    }
    for (Index k = 0; k < memory_.count_kinds(); ++k) {
      KindTokens& tokens = made->kind(k);
      PageLists::assign(tokens, from.kind(k));
      tokens.exact = from.kind(k).exact;
      tokens.tail = from.kind(k).tail;
      tokens.tail_length = from.kind(k).tail_length;
    }
    made->states = from.states;
    memory_.for_pieces(*made, [](PageCounts& counts, Page piece) { counts.hold(piece); });
    made->length = from.length;
    made->prompt_length = from.prompt_length;
    set_source(*made, from.source);
    index_.move(*made, from.place);
    recount(*made);
    return made;
  }

  /// Offers some more ids. Throws CapacityError if the system refuses the memory.
  void offer_more(Entry& entry, TokenIds ids) { index_.extend(entry, ids); }

  void offer_at_most(Entry& entry, Index length) {
    if (length < entry.offered()) index_.move(entry, entry.place.cut(length));
  }

  /// Its windows must allow that. It changes no byte, and so leaves tails to be mended.
  void cut(Entry& entry, Index length) {
    if (length == entry.length) return;
    for (Index k = 0; k < memory_.count_kinds(); ++k) {
      KindTokens& tokens = entry.kind(k);
      memory_.lists(k).cut(tokens, tokens.extent.prefix(length));
      if (tokens.tail != no_piece && length > 0) continue;
      let_go(memory_.tails(k), tokens.tail);
      tokens.exact = nullptr;
      tokens.history.cut(length);
      tokens.tail_length = length;
    }
    if (length == 0) let_go(memory_.states(), entry.states);
    const Marks marks = entry.all_marks();
    offer_at_most(entry, marks.whole_prefix(length));
    entry.marks.erase({marks.count_before(length), marks.count_before(entry.length)});
    entry.draft = {};
    entry.length = length;
    recount(entry);
  }

  /// Frees what has left its windows, but for what a cut to `shortest` needs.
  void expire(Entry& entry, Index shortest = largest_size) {
    for (Index k = 0; k < memory_.count_kinds(); ++k) {
      KindTokens& tokens = entry.kind(k);
      memory_.lists(k).expire(tokens, memory_.kind(k).at_rest(tokens.extent, shortest));
      tokens.pages.shrink();
    }
    recount(entry);
  }

  /// Call it after a change to the lists of an entry that is not saved.
  void recount(Entry& entry) {
    Index pages = 0;
    for (const KindTokens& tokens : entry.kinds) pages += tokens.pages.size();
    const Index bytes = Entry::bytes_for(memory_.count_kinds(), pages,
                                         entry.marks.size() + entry.draft.nodes.size());
    needed_lists_ += bytes - std::exchange(entry.bytes, bytes);
  }

  /// Keeps what can be reused of an entry, unless a saved one has that already. Returns the one
  /// that has it, or null if there is nothing.
  Entry* save(OwnedEntry owned) {
    const Index length = resume_point(memory_, *owned, largest_size);
    if (length == 0) return nullptr;
    const PrefixSearch same{owned->place.cut(length), owned->all_marks(), length - 1, true};
    Entry* saved = same.run(memory_).entry;
    if (saved == nullptr) {
      saved = std::exchange(owned.entry, nullptr);
      cut(*saved, length);
      saved->is_turn = saved->source != nullptr || length > saved->prompt_length;
      set_source(*saved, nullptr);
      set_saved(*saved, true);
    }
    touch(saved);
    return saved;
  }

  /// Makes it the most recently used, if it is a saved entry.
  void touch(Entry* entry) {
    if (entry == nullptr || entry->is_needed) return;
    unlist(*entry);
    list_after(*entry, *saved_.older);
    entry->last_use = clock_++;
  }

  /// If an entry's source is an earlier turn than a saved one of that `length`, it is the next to
  /// be evicted. Or else a chat would hold three checkpoints where it needs two.
  void outgrow_source(const Entry& entry, Index length) {
    Entry* const source = entry.source;
    if (source == nullptr || source->is_needed || !source->is_turn || source->length >= length) {
      return;
    }
    unlist(*source);
    list_after(*source, saved_);
    source->last_use = -1;
  }

  /// Prompts part at this saved entry, if there is one, so the sequence now keeps that recent.
  void part_at(Entry& entry, Entry* saved) {
    if (saved == nullptr) return;
    saved->is_turn = false;
    outgrow_source(entry, saved->length);
    set_source(entry, saved);
  }

  static void set_source(Entry& entry, Entry* source) {
    if (source != nullptr) ++source->references;
    Entry* const old = std::exchange(entry.source, source);
    if (old != nullptr && --old->references == 0) delete old;
  }

  /// An entry that is some other's source stays, empty, until that one lets go.
  void destroy(Entry& entry) {
    if (!entry.is_needed) set_saved(entry, false);
    unlist(entry);
    memory_.for_pieces(entry, [](PageCounts& counts, Page piece) { counts.let_go(piece); });
    index_.move(entry, {});
    needed_lists_ -= entry.bytes;
    set_source(entry, nullptr);
    entry.kinds.clear();
    if (--entry.references == 0) delete &entry;
  }

 private:
  Index other_bytes() const { return index_.bytes() + needed_lists_ + saved_lists_; }

  OwnedEntry make_blank() {
    return allocating([&] {
      OwnedEntry made({this, new Entry});
      made->kinds.resize(to_size(memory_.count_kinds()));
      return made;
    });
  }

  static void let_go(PiecePool& pool, Page& piece) {
    if (piece != no_piece) pool.counts().let_go(std::exchange(piece, no_piece));
  }

  static void unlist(Entry& entry) {
    if (entry.older == nullptr) return;
    entry.older->newer = entry.newer;
    entry.newer->older = entry.older;
    entry.older = entry.newer = nullptr;
  }

  static void list_after(Entry& entry, Entry& older) {
    entry.older = &older;
    entry.newer = std::exchange(older.newer, &entry);
    entry.newer->older = &entry;
  }

  void set_saved(Entry& entry, bool is_saved) {
    memory_.for_pieces(entry, [&](PageCounts& counts, Page piece) {
      is_saved ? counts.weaken(piece) : counts.strengthen(piece);
    });
    index_.set_needed(entry, !is_saved);
    const Index change = is_saved ? 1 : -1;
    count_saved_ += change;
    saved_lists_ += change * entry.bytes;
    needed_lists_ -= change * entry.bytes;
  }

  /// Where any page can be the last, an entry gives up only as many as free so many `bytes`.
  void evict(Entry& entry, Index bytes) {
    if (memory_.needs_checkpoints()) return destroy(entry);
    Index page_bytes = 0;
    for (Index k = 0; k < memory_.count_kinds(); ++k) {
      page_bytes += memory_.pages(k).stride() / memory_.kind(k).pool;
    }
    const Index pages = ceil_div(entry.length, model_page_size) - ceil_div(bytes, page_bytes);
    const PageCounts& counts = memory_.pages(0).counts();
    if (pages <= 0 || counts.holders(entry.kind(0).pages[pages - 1]) > 1) return destroy(entry);
    set_saved(entry, false);
    cut(entry, pages * model_page_size);
    set_saved(entry, true);
  }

  ModelMemory memory_;
  Index budget_;
  PrefixIndex index_;
  Entry saved_;  // it closes the ring of saved entries: its `newer` is the least recently used
  Index count_saved_ = 0;
  Index clock_ = 0;
  Index needed_lists_ = 0;  // in bytes, like the next
  Index saved_lists_ = 0;
};

inline void EntryHandle::release() const {
  if (entry != nullptr) owner->destroy(*entry);
}

}  // namespace kvattn::detail::inline KVATTN_ABI
