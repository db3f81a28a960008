// Carries out an edit on the stored tokens of one side, in place and from the front.
#pragma once

#include <kvattn/cache/edited_history.hpp>
#include <kvattn/view/token_bytes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class EditedTokens {
 public:
  /// `before` has the sequence's old pages, its old history, and the copy of its exact tokens.
  EditedTokens(const StoreView& store, const Edit& edit, const SequenceMap& before,
               const SequenceMap& after, Half* scratch)
      : store_(store),
        edit_(edit),
        before_(store, before),
        after_(store, after),
        scratch_(scratch) {}

  /// The body's tokens from `end` on are in place already.
  void write(Index end, const EditedHistory& history) const {
    const simd::DefaultFloatMode mode;
    // Exact runs come first, as they may be decoded from codes that the body will overwrite.
    for (const Run& run : after_.stored()) {
      if (run.is_exact()) fill_exact(run, /*has_unmoved=*/true);
    }
    for (Index i = 0; i < after_.pins(); ++i) {
      if (history.is_new(after_.pin(i).holds)) fill_exact(after_.pin(i), /*has_unmoved=*/false);
    }
    const Run& body = after_.body();
    for (const Range held : body.blocks_of(body.sequence->extent)) {
      const Range changed = held.within({round_down(edit_.first, body.stripe), end});
      body.stripe == 1 ? move(changed) : write_stripes(changed);
    }
  }

 private:
  void fill_exact(const Run& run, bool has_unmoved) const {
    for_held_tokens(run, run.holds, [&](Index position, Index head) {
      if (has_unmoved && position < edit_.first && before_.has_exact(position)) return;
      before_.read_halves(edit_.source(position), head, run.row(position, head));
    });
  }

  void move(Range positions) const {
    while (!positions.empty()) {
      const Spot to = after_.body().sequence->at(positions.first);
      const Spot from = before_.body().sequence->at(edit_.source(positions.first));
      const Index slot_end = positions.first + store_.tokens - greater(to.token, from.token);
      const Index count = edit_.count_successive(positions.within({0, slot_end}));
      move_tokens({store_, to, store_, from, count});
      positions.first += count;
    }
  }

  /// A stripe that was one before keeps its codes, and any other is encoded anew.
  void write_stripes(Range positions) const {
    const Run& body = after_.body();
    const Index size = body.stripe;
    for (Index first = positions.first; first < positions.end; first += size) {
      if (edit_.keeps_tile(first)) {
        move({first, first + size});
        continue;
      }
      body.write(first + size - 1, {0, store_.heads}, [&](Index position, Index head) {
        Half* const start = scratch_ + (position - first) * after_.dim();
        const Row row{reinterpret_cast<std::byte*>(start), Precision::f16, sizeof(Half)};
        before_.read_halves(edit_.source(position), head, row);
        return row;
      });
    }
  }

  const StoreView& store_;
  const Edit& edit_;
  Runs before_;
  Runs after_;
  Half* scratch_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
