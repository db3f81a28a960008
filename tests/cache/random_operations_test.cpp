// Random operations on a paged cache with few pages, against a plain model of its sequences.
#include <map>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

class Simulation {
 public:
  Simulation(const PagedSize& size, const Layout& layout)
      : size_(size),
        cache_(make_paged_cache({.kv_cache_precision = Precision::f32, .kv_cache_layout = layout},
                                {1, 1}, size)),
        random_(static_cast<std::uint64_t>(size.window + size.pages)) {}

  Index shortages = 0;
  Index refused_rollbacks = 0;
  Index edits = 0;

  void step() {
    const Index id = random_.between(0, 7);
    const Index kind = random_.between(0, 23);
    if (!model_.contains(id)) {
      start(id, kind < 14 && !model_.empty());
    } else if (kind < 10) {
      append();
    } else if (kind < 14) {
      truncate(id);
    } else if (kind < 16) {
      const Index free = cache_.free_pages() + cache_.pages_held(id);
      cache_.release(id);
      ASSERT_EQ(cache_.free_pages(), free);
      model_.erase(id);
    } else if (kind < 17) {
      cache_.trim(id);
      model_[id].undo = length(id);
    } else if (kind < 19) {
      reorder();
    } else if (kind < 20) {
      copy(id);
    } else if (kind < 23) {
      edit(id, /*erases=*/kind == 20);
    } else {
      change_room();
    }
    check_pages();
    for (const auto& entry : model_) check_tokens(entry.first);
  }

 private:
  struct Sequence {
    std::vector<float> tokens;  // each number is used once
    Index longest = 0;          // since it was last too short to have freed anything
    Index undo = 0;             // the length before the last append
  };

  Index length(Index id) { return std::ssize(model_.at(id).tokens); }
  Index any_live() {
    return std::next(model_.begin(), random_.between(0, std::ssize(model_) - 1))->first;
  }
  std::vector<Index> some_live() {
    std::vector<Index> ids = {any_live()};
    for (const auto& entry : model_) {
      if (entry.first != ids[0] && random_.between(0, 1) == 0) ids.push_back(entry.first);
    }
    return ids;
  }

  void start(Index id, bool as_fork) {
    const Index parent = as_fork ? any_live() : id;
    as_fork ? cache_.fork(parent, id) : cache_.create(id);
    model_[id] = as_fork ? model_[parent] : Sequence{};
  }

  void append() {
    std::vector<Request> batch;
    Tensor tokens(0, 1, 1);
    for (const Index id : some_live()) {
      batch.push_back({id, random_.between(0, random_.between(0, 3) == 0 ? 50 : 3)});
      tokens.tokens += batch.back().queries;
    }
    while (std::ssize(tokens.data) < tokens.tokens) tokens.data.push_back(++serial_);
    const Index free = cache_.free_pages();
    const Index needed = cache_.pages_needed(batch);
    ASSERT_EQ(cache_.can_append(batch), needed <= free);
    if (needed > free) {
      ++shortages;
      expect_refused<CapacityError>("pages", [&] { cache_.append(batch, tokens, tokens); });
      ASSERT_EQ(cache_.free_pages(), free);
      return;
    }
    cache_.append(batch, tokens, tokens);
    ASSERT_EQ(std::max<Index>(0, free - cache_.free_pages()), needed);
    auto next = tokens.data.begin();
    for (const Request& request : batch) {
      if (request.queries == 0) continue;
      Sequence& sequence = model_[request.sequence];
      sequence.undo = length(request.sequence);
      sequence.tokens.insert(sequence.tokens.end(), next, next + request.queries);
      sequence.longest = std::max(sequence.longest, length(request.sequence));
      next += request.queries;
      check_attention(request);
    }
  }

  void truncate(Index id) {
    Sequence& sequence = model_[id];
    const Index dropped = random_.between(0, random_.between(0, 3) == 0 ? length(id) : 8);
    const Index kept = std::max<Index>(0, length(id) - dropped);
    if (!cache_.can_truncate(id, kept)) {
      ASSERT_GT(size_.window, 0);
      ASSERT_LT(kept, std::min(sequence.undo, sequence.longest - size_.slack));
      ++refused_rollbacks;
      return expect_refused("freed", [&] { cache_.truncate(id, kept); });
    }
    cache_.truncate(id, kept);
    sequence.tokens.resize(to_size(kept));
    sequence.undo = std::min(sequence.undo, kept);
    if (kept <= size_.keep_first) sequence.longest = kept;
  }

  void edit(Index id, bool erases) {
    const Index reach = random_.between(0, 1) == 0 ? length(id) : std::min<Index>(8, length(id));
    const Index first = length(id) - random_.between(0, reach);
    const Index whole_pages = std::min(length(id), first + size_.page_size);
    const Index end = random_.between(0, 2) == 0 ? whole_pages : random_.between(first, length(id));
    std::vector<Index> kept;
    for (Index t = erases ? end : first; t < length(id); ++t) {
      if (erases || random_.between(0, 2) > 0) kept.push_back(t);
    }
    const auto call = [&] { erases ? cache_.erase(id, first, end) : cache_.keep(id, first, kept); };
    Sequence& sequence = model_[id];
    const Index result = first + std::ssize(kept);
    if (!(erases ? cache_.can_erase(id, first, end) : cache_.can_keep(id, first, kept))) {
      const bool may_lack_pages = cache_.free_pages() <= detail::ceil_div(result, size_.page_size);
      const bool may_lack_window =
          size_.window > 0 && first < std::min(sequence.undo, sequence.longest - size_.slack);
      ASSERT_TRUE(may_lack_window || (may_lack_pages && cache_.shared_pages() > 0));
      return expect_refused<Error>("cannot", call);
    }
    call();
    ++edits;
    for (Index to = first; const Index from : kept) {
      sequence.tokens[to_size(to++)] = sequence.tokens[to_size(from)];
    }
    sequence.tokens.resize(to_size(result));
    sequence.undo = result;
    // The freed tokens may have moved, and the slack be used up.
    if (first < sequence.longest - size_.slack) sequence.longest = result + size_.slack;
    if (result > 0) check_attention({id, 1});
  }

  void change_room() {
    const Index kind = random_.between(0, 9);
    if (kind < 5) return cache_.shrink();
    if (kind == 5 && size_.pages < most_pages_) return cache_.grow(++size_.pages);
    cache_ = cache_.clone();
  }

  void reorder() {
    const std::vector<Index> ids = some_live();
    std::vector<Index> parents;
    const std::map<Index, Sequence> before = model_;
    for (const Index id : ids) model_[id] = before.at(parents.emplace_back(any_live()));
    cache_.reorder(ids, parents);
  }

  void copy(Index to) {
    const Index from = any_live();
    if (!can_copy_sequence(cache_, from, cache_, to)) {
      return expect_refused<CapacityError>("", [&] { copy_sequence(cache_, from, cache_, to); });
    }
    copy_sequence(cache_, from, cache_, to);
    model_[to] = model_[from];
    if (from != to) model_[to].undo = length(to);
  }

  /// Every page is free or held, and the counts are those of the tables.
  void check_pages() {
    ASSERT_EQ(cache_.sequences(), std::ssize(model_));
    std::vector<int> holders(to_size(size_.pages));
    for (const detail::NamedSequence& sequence : cache_.view().owner.sequences) {
      ASSERT_EQ(sequence.pages.size(), sequence.extent.held_pages(size_.page_size));
      for (const detail::Page page : sequence.pages.span()) ++holders.at(to_size(page));
    }
    ASSERT_EQ(cache_.free_pages(), std::ranges::count(holders, 0));
    ASSERT_EQ(cache_.shared_pages(), std::ranges::count_if(holders, [](int n) { return n > 1; }));
  }

  void check_tokens(Index id) {
    ASSERT_EQ(cache_.length(id), length(id));
    for (const detail::Range held : detail::find_sequence(cache_.view(), id).extent.held()) {
      const auto first = model_[id].tokens.begin() + held.first;
      const std::vector<float> expected(first, first + held.size());
      const Tokens got = stored(cache_.view(), id, held);
      ASSERT_TRUE(got.keys.data == expected && got.values.data == expected) << "sequence " << id;
    }
  }

  /// An append's own queries must find all that they see.
  void check_attention(const Request& request) {
    Tensor outputs(request.queries, 1, 1);
    attend(cache_, {request}, Tensor(request.queries, 1, 1), outputs);
    const Index position = length(request.sequence) - request.queries;
    double sum = 0;
    double count = 0;
    for (Index key = 0; key <= position; ++key) {
      if (size_.window > 0 && key >= size_.keep_first && key <= position - size_.window) continue;
      sum += static_cast<double>(model_[request.sequence].tokens[to_size(key)]);
      ++count;
    }
    ASSERT_NEAR(outputs.data[0], sum / count, 1e-5 * sum / count);
  }

  PagedSize size_;
  Index most_pages_ = size_.pages + 2;
  AnyPagedCache cache_;
  Random random_;
  std::map<Index, Sequence> model_;
  float serial_ = 0;
};

TEST(PagedCache, SurvivesRandomOperationsWithNoWrongTokenAndNoLeakedPage) {
  const std::pair<PagedSize, Layout> setups[] = {
      {{.pages = 14, .page_size = 16}, Tiled{}},
      {{.pages = 7, .page_size = 32}, Order<3, 1, 2, 0>{}},
      {{.pages = 12, .page_size = 16, .window = 9}, Order<1, 2, 0, 3>{}},
      {{.pages = 16, .page_size = 16, .window = 21, .keep_first = 3, .slack = 6}, Tiled{}}};
  for (const auto& [size, layout] : setups) {
    Simulation simulation(size, layout);
    for (int i = 0; i < 30000; ++i) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "in operation " << i << ", with window " << size.window;
    }
    EXPECT_GT(simulation.shortages, 1000);
    EXPECT_GT(simulation.edits, 1000);
    EXPECT_EQ(simulation.refused_rollbacks > 50, size.window > 0);
  }
}

}  // namespace
}  // namespace kvattn::tests
