// The bytes of a model's cache: its pools of pieces, each layer's view of them, and their copies.
#pragma once

#include <kvattn/model/entry.hpp>
#include <kvattn/model/piece_pool.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// What a call would add: so many pieces of each pool, and some other bytes.
struct Demand {
  Buffer<Index> pieces = {};
  Index other_bytes = 0;

  Index& pages(Index kind) const { return pieces[2 * kind]; }
  Index& tails(Index kind) const { return pieces[2 * kind + 1]; }
  Index& states() const { return pieces[pieces.size() - 1]; }
};

class ModelMemory : public ModelLayout {
 public:
  ModelMemory(List<LayerSpec> specs, Index budget, bool huge_pages) : ModelLayout(specs) {
    for (const LayerKind& each : kinds()) {
      pools_.emplace_back(each.page_bytes, budget, huge_pages);
      pools_.emplace_back(each.tail_bytes, budget, huge_pages);
    }
    pools_.emplace_back(state_bytes(), budget, huge_pages);
    views_.reset(layers());
    for (Index i = 0; i < layers(); ++i) views_.add(layer(i).page ? place(layer(i)) : CacheView{});
  }

  PiecePool& pages(Index kind) { return pools_[to_size(2 * kind)]; }
  PiecePool& tails(Index kind) { return pools_[to_size(2 * kind + 1)]; }
  PiecePool& states() { return pools_.back(); }
  const PiecePool& pages(Index kind) const { return pools_[to_size(2 * kind)]; }
  const PiecePool& tails(Index kind) const { return pools_[to_size(2 * kind + 1)]; }
  const PiecePool& states() const { return pools_.back(); }
  PageLists lists(Index number) { return {pages(number).counts(), kind(number).page_tokens()}; }

  /// A demand for no pieces, which the caller fills in.
  Demand demand(Index other_bytes = 0) const {
    Demand demand{{}, other_bytes};
    demand.pieces.zero(std::ssize(pools_));
    return demand;
  }

  /// The bytes of so many pieces from each pool as `count(pool, its number)` says.
  template <class Count>
  Index bytes_of(Count count) const {
    Index bytes = 0;
    for (Index i = 0; const PiecePool& pool : pools_) {
      Index own = 0;
      if (multiply_overflows(count(pool, i++), pool.stride(), own)) return largest_size;
      bytes = lesser(bytes + lesser(own, largest_size), largest_size);
    }
    return bytes;
  }

  Index bytes_of(const Demand& demand) const {
    return demand.other_bytes +
           bytes_of([&](const PiecePool& /*pool*/, Index i) { return demand.pieces[i]; });
  }

  /// Makes the pieces of a demand resident, and discards other free ones until all pieces take at
  /// most `room`. Throws CapacityError if the system refuses the memory.
  void make_resident(const Demand& demand, Index room) {
    const auto resident = [&](const PiecePool& pool, Index i) {
      return pool.counts().used() + greater(pool.idle(), demand.pieces[i]);
    };
    Index excess = bytes_of(resident) - room;
    for (Index i = 0; i < demand.pieces.size(); ++i) {
      PiecePool& pool = pools_[to_size(i)];
      for (; excess > 0 && pool.idle() > demand.pieces[i]; excess -= pool.stride()) {
        pool.discard_idle();
      }
    }
    for (Index i = 0; i < demand.pieces.size(); ++i) {
      while (pools_[to_size(i)].idle() < demand.pieces[i]) pools_[to_size(i)].add_idle();
    }
  }

  /// Of a layer that stores keys, for the sequences in a table of its kind's tokens.
  CacheView view(Index number, std::span<NamedSequence* const> buckets) const {
    CacheView view = views_[number];
    view.owner.sequences.buckets = buckets;
    return view;
  }

  std::span<std::byte> state(Index number, const Entry& entry) const {
    const LayerPlace& own = layer(number);
    return {states().at(entry.states) + own.offset, to_size(own.state_bytes)};
  }

  /// A function for `PageLists`.
  auto page_copier(Index number) const {
    return [this, number](Index to, Index from, Index tokens) {
      for (const Index each : kind(number).layers.span()) {
        copy_page(views_[each], to, from, ceil_div(tokens, kind(number).pool));
      }
    };
  }

  /// Gives `to` a layer's exact tokens, mended, and returns their history. `to` may be where they
  /// are already.
  History copy_tail(Index number, const KindTokens& from, std::byte* to) const {
    History history = from.history;
    if (from.tail == no_piece) return history;
    const CacheView& view = views_[number];
    const std::byte* const own = from.exact + view.owner.exact_offset;
    if (to != own) copy_exact_tokens(view, to, own, from.tail_length, history);
    SequenceMap map = from.map(view.keys.slots, model_page_size);
    map.exact = to;
    map.history = &history;
    mend_after_cut(view, map, from.tail_length);
    return history;
  }

  /// Gives `tokens` a new tail with the exact tokens of `from`, which may be the same.
  void replace_tail(Index number, KindTokens& tokens, const KindTokens& from) {
    PiecePool& pool = tails(number);
    const Page piece = pool.counts().take();
    fill_tail(number, tokens, from, pool.at(piece));
    if (tokens.tail != no_piece) pool.counts().let_go(tokens.tail);
    tokens.tail = piece;
    tokens.exact = pool.at(piece);
  }

  bool shares_tail(Index number, const KindTokens& tokens, Holding sharers = Holding::all) const {
    return tokens.tail != no_piece && tails(number).counts().holders(tokens.tail, sharers) > 1;
  }

  /// Mends those of an entry's tails that need it, and are its own.
  void mend_own_tails(Entry& entry) const {
    for (Index k = 0; k < count_kinds(); ++k) {
      KindTokens& tokens = entry.kind(k);
      if (tokens.needs_mending() && !shares_tail(k, tokens)) {
        fill_tail(k, tokens, tokens, tokens.exact);
      }
    }
  }

  /// Calls `visit(counts, piece)` for each piece that an entry holds.
  template <class Visit>
  void for_pieces(const Entry& entry, Visit visit) {
    for (Index k = 0; k < std::ssize(entry.kinds); ++k) {
      const KindTokens& tokens = entry.kind(k);
      PageCounts& counts = pages(k).counts();
      for (Index i = tokens.pages.size(); i-- > 0;) visit(counts, tokens.pages[i]);
      if (tokens.tail != no_piece) visit(tails(k).counts(), tokens.tail);
    }
    if (entry.states != no_piece) visit(states().counts(), entry.states);
  }

 private:
  CacheView place(const LayerPlace& own) const {
    const PlacedLayer& page = *own.page;
    const PiecePool& pool = pages(own.kind);
    std::byte* const start = pool.at(0) + (pool.counts().pages() > 0 ? own.offset : 0);
    CacheView view{page.keys.view_at(start), page.values_at(start, start + page.keys.bytes())};
    for (StoreView* const store : {&view.keys, &view.values}) {
      store->slots = greater(1, pool.counts().pages());
      store->addressing.codes.slot = store->addressing.scales.slot = pool.stride();
    }
    view.values.exact_start = page.exact_keys;
    view.owner = {.paged = true,
                  .retention = own.retention,
                  .exact_offset = own.tail_offset,
                  .pool = kind(own.kind).pool};
    return view;
  }

  void fill_tail(Index number, KindTokens& tokens, const KindTokens& from, std::byte* to) const {
    History history;
    for (const Index each : kind(number).layers.span()) {
      history = copy_tail(each, from, to + layer(each).tail_offset);
    }
    tokens.history = history;
    tokens.tail_length = tokens.extent.length;
  }

  std::vector<PiecePool> pools_;  // as `Demand` orders them
  Buffer<CacheView> views_;       // of each layer, without sequences
};

}  // namespace kvattn::detail::inline KVATTN_ABI
