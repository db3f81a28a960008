// Loads a prompt file as a model's sequence.
#pragma once

#include <kvattn/model/model_sequences.hpp>
#include <kvattn/prompt/loader.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A model's layers as a file has them: those with keys, and those with states.
struct FileLayers {
  Buffer<Index> with_keys;
  Buffer<Index> with_states;
  Buffer<Index> state_sizes;

  explicit FileLayers(const ModelLayout& layout) {
    for (Buffer<Index>* const list : {&with_keys, &with_states, &state_sizes}) {
      list->reset(layout.layers());
    }
    for (Index i = 0; i < layout.layers(); ++i) {
      if (layout.layer(i).page) with_keys.add(i);
      if (layout.layer(i).state_bytes == 0) continue;
      with_states.add(i);
      state_sizes.add(layout.layer(i).state_bytes);
    }
  }

  /// None, if the entry is empty.
  Buffer<std::span<std::byte>> states_of(const ModelMemory& memory, const Entry& entry) const {
    Buffer<std::span<std::byte>> states;
    if (entry.states == no_piece) return states;
    states.reset(with_states.size());
    for (const Index layer : with_states.span()) states.add(memory.state(layer, entry));
    return states;
  }
};

/// Loads into a new entry, so that a sequence is replaced only once nothing can fail.
class EntryLoad {
 public:
  EntryLoad(const std::string& path, ModelSequences& model, Index id, const LoadOptions& options)
      : model_(model),
        id_(id),
        old_(model.contains(id) ? &model.find_idle(id) : nullptr),
        layers_(memory()),
        targets_(to_size(layers_.with_keys.size())),
        loader_(path, 0, options) {
    if (old_ != nullptr) loader_.set_marks(old_->all_marks());
    for (Index i = 0; i < layers_.with_keys.size(); ++i) {
      loader_.add_layer(memory().view(layers_.with_keys[i], targets_[to_size(i)].table.buckets()));
    }
  }

  bool is_possible() { return check() && model_.entries().fits(demand()); }

  PromptInfo run() {
    if (!check()) loader_.refuse();
    Entries& entries = model_.entries();
    const Demand room = demand();
    entries.check_fits(room, {"load a prompt of ", length(), " tokens"});
    loader_.stage();
    entries.make_room(room);
    OwnedEntry entry = entries.make_empty(old_ != nullptr ? old_->place.scope() : 0);
    take_pieces(*entry);
    const auto states = layers_.states_of(memory(), *entry);
    if (!loader_.copy() || !loader_.reader().copy_states(states.span())) loader_.refuse_file();
    take_marks(*entry);
    take_histories(*entry);
    entries.offer_more(*entry,
                       TokenIds(loader_.reader().info().tokens).first(to_size(offer(*entry))));
    entries.recount(*entry);
    if (old_ == nullptr) {
      model_.add(id_, std::move(entry));
    } else {
      model_.replace(id_, std::move(entry));
    }
    return std::move(loader_.reader().info());
  }

 private:
  /// A layer's sequence 0. Its pages and its tail are the entry's, and its history its own.
  struct Target {
    NamedSequence sequence;
    LoneSequence table{sequence};
  };

  const ModelMemory& memory() const { return model_.memory(); }
  Index length() { return loader_.reader().info().length; }
  Index kind_of(Index i) const { return memory().layer(layers_.with_keys[i]).kind; }

  /// Also gives the layers of each kind one extent.
  bool check() {
    if (!loader_.check(layers_.state_sizes.span())) return false;
    extents_.zero(memory().count_kinds());
    for (Index i = 0; i < layers_.with_keys.size(); ++i) {
      const Extent& own = loader_.extent(i);
      const LayerKind& kind = memory().kind(kind_of(i));
      Extent& common = extents_[kind_of(i)];
      common = kind.at_rest({length(), History::hull(common.freed, own.freed)});
      if (own.length != length() / kind.pool) {
        if (memory().layer(layers_.with_keys[i]).indexed >= 0) {
          return loader_.reader().refuse({"its index keys are pooled, and the cache's are not"});
        }
        return loader_.reader().refuse({"its layers differ in length, as a ModelCache's cannot"});
      }
      if (kind.retention.window == 0 && !own.freed.empty()) {
        return loader_.reader().refuse({"layer ", i, " had a window, and the cache's has none"});
      }
      if (!has_same_pins(i)) {
        return loader_.reader().refuse({"layer ", i, " was cut or edited apart from the others"});
      }
    }
    for (Index i = 0; i < layers_.with_keys.size(); ++i) {
      loader_.extent(i).freed = extents_[kind_of(i)].freed;
    }
    return true;
  }

  /// As the first layer of its kind.
  bool has_same_pins(Index i) {
    Index first = 0;
    while (kind_of(first) != kind_of(i)) ++first;
    const PromptReader& reader = loader_.reader();
    return std::memcmp(reader.history(i).pins, reader.history(first).pins, sizeof History{}.pins) ==
           0;
  }

  Demand demand() {
    Demand demand = memory().demand();
    Index pages = 0;
    for (Index k = 0; k < memory().count_kinds(); ++k) {
      pages += demand.pages(k) = extents_[k].held_pages(memory().kind(k).page_tokens());
      demand.tails(k) = memory().kind(k).has_tails() && length() > 0 ? 1 : 0;
    }
    demand.states() = memory().has_states() && length() > 0 ? 1 : 0;
    const Index marks = std::ssize(loader_.reader().marks()) + std::ssize(marks_ahead());
    demand.other_bytes = Entry::bytes_for(memory().count_kinds(), pages, marks) +
                         PrefixIndex::path_bytes(0) +
                         PrefixIndex::path_bytes(lesser(length(), loader_.described()));
    return demand;
  }

  void take_pieces(Entry& entry) {
    ModelMemory& pools = model_.entries().memory();
    entry.length = length();
    if (entry.length == 0) return;
    for (Index k = 0; k < pools.count_kinds(); ++k) {
      KindTokens& tokens = entry.kind(k);
      tokens.pages.reserve(extents_[k].held_pages(memory().kind(k).page_tokens()));
      tokens.extent = extents_[k];
      pools.lists(k).lengthen(tokens, 0);
      if (pools.kind(k).has_tails()) pools.replace_tail(k, tokens, {});
      tokens.tail_length = entry.length;
    }
    if (pools.has_states()) entry.states = pools.states().counts().take();
    for (Index i = 0; i < layers_.with_keys.size(); ++i) {
      NamedSequence& target = targets_[to_size(i)].sequence;
      PageLists::assign(target, entry.kind(kind_of(i)));
      target.exact = entry.kind(kind_of(i)).exact;
    }
  }

  /// Of the tokens that the old sequence was yet to get.
  Marks marks_ahead() const {
    return old_ == nullptr ? Marks() : old_->all_marks().from(old_->length);
  }

  /// The file's, and what `create` was told of the tokens that follow those.
  void take_marks(Entry& entry) {
    entry.marks.assign(loader_.reader().marks().before(length()));
    const Index end = entry.marks.size() == 0 ? 0 : entry.marks.span().back().end;
    for (const TokenMark& mark : marks_ahead().from(greater(end, length()))) {
      entry.marks.reserve(entry.marks.size() + 1);
      entry.marks.add(mark);
    }
    if (old_ != nullptr) entry.prompt_length = old_->prompt_length;
  }

  /// A kind gets the worst of its layers'. They differ only if some were converted.
  void take_histories(Entry& entry) const {
    for (Index i = 0; i < layers_.with_keys.size(); ++i) {
      History own = targets_[to_size(i)].sequence.history;
      History& all = entry.kind(kind_of(i)).history;
      own.first_moved = lesser(own.first_moved, all.first_moved);
      own.decoded_end = greater(own.decoded_end, all.decoded_end);
      own.worn = History::hull(own.worn, all.worn);
      own.worn_by_edits = History::hull(own.worn_by_edits, all.worn_by_edits);
      all = own;
    }
  }

  /// How many tokens are as a fresh sequence of the saved ids would have them.
  Index offer(const Entry& entry) {
    Index most = lesser(lesser(length(), loader_.described()), entry.all_marks().first_private());
    if (!marks_ahead().empty()) {  // the file may lack some of them
      most = lesser(most, marks_ahead().first_difference(entry.all_marks().from(old_->length)));
    }
    if (!cuts_losslessly(memory(), entry, length())) most = lesser(most, length() - 1);
    for (const KindTokens& tokens : entry.kinds) {
      const History& history = tokens.history;
      most = lesser(most, history.first_moved);
      if (!history.worn.empty()) most = lesser(most, history.worn.first);
      for (const Range pin : history.pins) most = pin.empty() ? most : lesser(most, pin.first);
    }
    return most;
  }

  ModelSequences& model_;
  Index id_;
  const Entry* old_;  // the sequence that it replaces, or null
  FileLayers layers_;
  std::vector<Target> targets_;
  Loader loader_;
  Buffer<Extent> extents_;  // by kind
};

}  // namespace kvattn::detail::inline KVATTN_ABI
