// The cache of a whole model, within one budget, which reuses prefixes by itself.
#pragma once

#include <kvattn/cache/copy_sequence.hpp>
#include <kvattn/model/step.hpp>

namespace kvattn::detail::inline KVATTN_ABI {
struct ModelFiles;
}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// All layers of a model, for any number of sequences. The caller names the sequences, and an id
/// that is not live is an ArgumentError. A call that throws has changed no live sequence. It can be
/// moved.
///
/// For room, it evicts the least recently used checkpoint or released sequence. One is in use while
/// a sequence that started from about its end takes steps. But a chat's earlier turn goes first,
/// once a later one has been released. So to be reused, a chat needs room for its tokens and for
/// all that its latest turn has left: two checkpoints, three if its template drops answers, and one
/// for each `checkpoint_every` that the turn has passed.
class ModelCache {
 public:
  /// Reserves the budget's addresses twice for each different window and pair of precisions, and
  /// touches no memory. Throws ArgumentError, or CapacityError if the system refuses.
  ModelCache(detail::List<LayerSpec> layers, const ModelSize& size)
      : own_({detail::allocating([&] { return new detail::ModelSequences(layers, size); })}) {}

  /// A budget in which one sequence can reach so many `tokens`, in steps of up to `step`.
  static Index bytes_for(detail::List<LayerSpec> layers, Index tokens, Index step = 512) {
    detail::check_range("tokens", tokens, 0, detail::largest_size / 64);
    detail::check_range("step", step, 1);
    return detail::allocating([&] {
      return detail::bytes_of_sequence(detail::ModelLayout(layers), tokens,
                                       detail::greater(1, detail::lesser(step, tokens)));
    });
  }

  Index layers() const { return model().memory().given_layers(); }
  /// The budget.
  Index bytes() const { return model().entries().budget(); }
  /// All that it holds, with the prefixes that it would evict for room.
  Index bytes_used() const { return model().entries().used_bytes(); }
  /// What live sequences and open steps hold.
  Index bytes_live() const { return model().entries().needed_bytes(); }
  /// The number of live sequences.
  Index sequences() const { return model().count(); }
  /// The number of checkpoints and released sequences that it holds.
  Index prefixes() const { return model().entries().count_saved(); }

  bool contains(Index sequence) const { return model().contains(sequence); }
  /// It does not count the tokens of an open step.
  Index length(Index sequence) const { return model().find(sequence).length; }

  /// Starts a sequence with the longest prefix of a prompt that every layer can go on from, and
  /// returns its length. That leaves at least the last id. Throws CapacityError for a prompt that
  /// the whole budget could not hold.
  Index create(Index sequence, detail::List<std::int32_t> prompt = {},
               const CreateOptions& options = {}) {
    return model().create(sequence, prompt, options);
  }

  /// What `create` would return.
  Index reusable(detail::List<std::int32_t> prompt, const CreateOptions& options = {}) const {
    return model().find_prefix(prompt, options).length;
  }

  /// Marks tokens that a sequence is yet to get, as `CreateOptions::marks` does.
  void mark(Index sequence, const TokenMark& mark) { model().mark(sequence, mark); }

  /// Starts `to` as a copy of `from`. They share all their memory until one writes.
  void fork(Index from, Index to) { model().fork(from, to); }

  /// Ends a sequence. Its tokens stay for other prompts, until the room is needed.
  void release(Index sequence) { model().release(sequence); }

  /// Keeps a sequence as it is now for other prompts and for `truncate`, until the room is needed.
  /// Returns false if there is none now, or if some of its tokens are not offered for reuse.
  bool checkpoint(Index sequence) { return model().checkpoint(sequence); }

  /// Forgets all checkpoints and released sequences, and gives free memory back to the system.
  void drop_prefixes() {
    detail::Entries& entries = model().entries();
    const detail::Demand nothing = entries.memory().demand();
    entries.evict_all();
    entries.memory().make_resident(nothing, 0);
  }

  /// How many of a sequence's `next` ids to take in one step, so that its states can be saved where
  /// a checkpoint is due. Without recurrent layers, that is all of them.
  Index step_size(Index sequence, detail::List<std::int32_t> next) const {
    const detail::Entry& entry = model().find(sequence);
    if (!model().memory().has_states()) return std::ssize(next);
    const auto wanted = model().wanted_checkpoints(entry, next);
    for (const auto& stop : wanted.stops()) {
      if (stop.length > entry.length) return stop.length - entry.length;
    }
    return std::ssize(next);
  }

  /// Takes room in all layers for each request's `queries` new tokens, whose ids follow one another
  /// in `ids`. The step refers to the requests' arrays. Throws CapacityError if live sequences
  /// leave too little room, and evicts nothing then.
  [[nodiscard]] Step begin(detail::Batch batch, detail::List<std::int32_t> ids) {
    return {model(), batch, ids};
  }
  [[nodiscard]] Step begin(Index sequence, detail::List<std::int32_t> ids) {
    return begin({{sequence, std::ssize(ids)}}, ids);
  }

  /// Whether there is room for that `begin`. Throws ArgumentError as it would.
  bool can_begin(detail::Batch batch) const { return has_room(batch, {}); }
  bool can_begin(detail::Batch batch, detail::List<std::int32_t> ids) const {
    return has_room(batch, ids);
  }
  bool can_begin(Index sequence, detail::List<std::int32_t> ids) const {
    return can_begin({{sequence, std::ssize(ids)}});
  }

  /// Keeps only a sequence's first `tokens`, and needs no room. Beyond a window's slack, and with
  /// recurrent layers, a checkpoint must exist at that length. One is also used where the cut would
  /// cost accuracy; without it, the tokens that follow are not offered for reuse. The marks of the
  /// tokens that go are removed.
  void truncate(Index sequence, Index tokens) { model().truncate(sequence, tokens); }
  bool can_truncate(Index sequence, Index tokens) const {
    return model().can_truncate(sequence, tokens);
  }

  /// These edit all layers as a `PagedCache`'s do one. The tokens that move are not reused, unless
  /// they are a path of the draft tree that the last step had; in a format with a tail, that is
  /// sure only for trees of up to 64 nodes. Any other edit also removes all marks from its first
  /// token on.
  void erase(Index sequence, Index first, Index end) {
    model().apply(sequence, detail::Edit::erasing(length(sequence), first, end));
  }
  void keep(Index sequence, Index first, detail::List<Index> positions) {
    model().apply(sequence, detail::Edit::keeping(length(sequence), first, positions));
  }
  bool can_erase(Index sequence, Index first, Index end) const {
    return model().can_apply(sequence, detail::Edit::erasing(length(sequence), first, end));
  }
  bool can_keep(Index sequence, Index first, detail::List<Index> positions) const {
    return model().can_apply(sequence, detail::Edit::keeping(length(sequence), first, positions));
  }

  /// Fills `keys` and `values` with a layer's tokens from position `first` on, dequantized.
  void read(Index layer, Index sequence, Index first, const Rows& keys,
            const Rows& values = {}) const {
    const Index owner = owner_of(layer);
    detail::EntryReader reader(model().memory(), model().find(sequence), sequence);
    kvattn::read(reader.view(owner), sequence, first, keys, values);
  }

  /// The same for its index keys. With a pool, `first` counts those.
  void read_index(Index layer, Index sequence, Index first, const Rows& keys) const {
    const Index own = model().memory().index_layer(layer);
    detail::EntryReader reader(model().memory(), model().find(sequence), sequence);
    kvattn::read(reader.view(own), sequence, first, keys);
  }

  /// As `copy_sequence`, from a layer to a cache of one layer.
  void copy_to(Index layer, Index sequence, CacheRef to, Index target) const {
    const Index owner = owner_of(layer);
    detail::EntryReader reader(model().memory(), model().find(sequence), sequence);
    copy_sequence(reader.view(owner), sequence, to, target);
  }

 private:
  friend detail::ModelFiles;

  detail::ModelSequences& model() const {
    if (own_.object == nullptr) detail::fail({"the cache was moved from"});
    return *own_.object;
  }

  /// The layer that stores a layer's keys.
  Index owner_of(Index layer) const {
    const detail::LayerPlace& own = model().memory().given_layer(layer);
    if (own.state_bytes > 0) detail::fail({"layer ", layer, " has no keys; it has a state"});
    return own.page ? layer : own.owner;
  }

  bool has_room(detail::Batch batch, std::optional<detail::TokenIds> ids) const {
    detail::check_step(batch, ids);
    return model().entries().fits(detail::step_demand(model(), batch, detail::Holding::strong));
  }

  detail::Boxed<detail::ModelSequences> own_;
};

}  // namespace kvattn::inline KVATTN_ABI
