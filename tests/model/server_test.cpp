// Seeded random servers on a `ModelCache`, under a budget that forces eviction.
#include <map>

#include "model/plain_model.hpp"
#include "support/files.hpp"

namespace kvattn::tests {
namespace {

class RandomServer {
 public:
  RandomServer(const PlainModel& model, unsigned seed)
      : model_(model),
        random_(seed),
        cache_(model.cache(ModelCache::bytes_for(model.specs(), 600, 200) * (2 + seed % 3), 128)) {}

  void run(Index calls) {
    using Call = void (RandomServer::*)();
    constexpr Call some[] = {&RandomServer::create,   &RandomServer::create, &RandomServer::release,
                             &RandomServer::release,  &RandomServer::fork,   &RandomServer::erase,
                             &RandomServer::truncate, &RandomServer::draft,  &RandomServer::reload};
    for (Index call = 0; call < calls && !::testing::Test::HasFailure(); ++call) {
      SCOPED_TRACE("call " + std::to_string(call));
      const Index prefixes = cache_.prefixes();
      const Index choice = below(2 * std::ssize(some));
      if (live_.empty()) {
        create();
      } else {
        choice < std::ssize(some) ? (this->*some[choice])() : step();
      }
      evictions += cache_.prefixes() < prefixes ? 1 : 0;
      ASSERT_LE(cache_.bytes_live(), cache_.bytes_used());
      ASSERT_LE(cache_.bytes_used(), cache_.bytes());
      for (const auto& [id, own] : live_) ASSERT_EQ(cache_.length(id), own.text.length());
    }
    while (!live_.empty()) release();
    EXPECT_EQ(cache_.bytes_live(), 0);
    cache_.drop_prefixes();
    EXPECT_EQ(cache_.bytes_used(), 0);
  }

  Index reused = 0;
  Index evictions = 0;

 private:
  struct Sequence {
    Text text;
    Ids waiting = {};  // the rest of its prompt
  };
  using Live = std::map<Index, Sequence>::value_type;

  Index below(Index end) { return static_cast<Index>(random_() % to_size(end)); }
  Live& any() { return *std::next(live_.begin(), below(std::ssize(live_))); }

  /// There are few ids, so that texts often agree by chance.
  Ids random_ids(Index count) {
    Ids ids(to_size(count));
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(below(3));
    return ids;
  }

  /// Mostly a part of an earlier text, and more.
  void create() {
    Text old =
        earlier_.empty() || below(8) == 0 ? Text{} : earlier_[to_size(below(std::ssize(earlier_)))];
    const Index most = std::min<Index>(old.length(), 450);
    const Index common =
        below(3) == 0 ? below(most + 1) : std::max<Index>(0, most - below(2) * below(80));
    const Ids prompt =
        part_of(old.ids, 0, common) + random_ids(1 + below(below(2) == 0 ? 250 : 20));
    Text text{below(10) == 0 ? below(3) : old.scope, old.marks};
    if (below(6) == 0) {
      const Index first = below(std::ssize(prompt));
      text.marks = {{first, first + 1 + below(40), to_size(below(3))}};
    }
    const Index foretold = cache_.reusable(prompt, text.options());
    if (live_.size() >= 6 || !has_room_for_lists()) return release();
    const Index found = cache_.create(next_id_, prompt, text.options());
    EXPECT_EQ(found, foretold);
    EXPECT_LT(found, std::ssize(prompt));
    reused += found;
    text.add(part_of(prompt, 0, found));
    live_[next_id_++] = {text, part_of(prompt, found, std::ssize(prompt))};
  }

  bool has_room_for_lists() const { return cache_.bytes() - cache_.bytes_live() > 16384; }

  void release() {
    const auto [id, own] = any();
    cache_.release(id);
    live_.erase(id);
    if (earlier_.size() >= 8) earlier_.erase(earlier_.begin());
    earlier_.push_back(own.text);
  }

  void fork() {
    if (live_.size() >= 6 || !has_room_for_lists()) return;
    const auto [id, own] = any();
    if (below(3) == 0) cache_.checkpoint(id);
    cache_.fork(id, next_id_);
    live_[next_id_++] = own;
  }

  /// If the cache offers all of a text, that must be as exact as a fresh one.
  void judge_wear(Text& text) {
    text.is_worn =
        cache_.reusable(text.ids + Ids{0}, text.options()) < text.length() || text.is_worn;
  }

  void truncate() {
    auto& [id, own] = any();
    const Index old = own.text.length();
    const Index length = std::max<Index>(0, old - below(below(2) == 0 ? 20 : 300));
    if (!cache_.can_truncate(id, length)) {
      EXPECT_THROW(cache_.truncate(id, length), ArgumentError);
      return;
    }
    cache_.truncate(id, length);
    own.text.keep(length, {});
    own.waiting.clear();
    if (length < old) judge_wear(own.text);
  }

  void erase() {
    auto& [id, own] = any();
    const Index length = own.text.length();
    if (length < 80 || below(2) == 0) return;
    const Index first = below(length - 70);
    const Index end = first + (below(2) == 0 ? 64 : 1 + below(9));
    if (!cache_.can_erase(id, first, end)) {
      EXPECT_THROW(cache_.erase(id, first, end), Error);
      return;
    }
    cache_.erase(id, first, end);
    std::vector<Index> kept(to_size(length - end));
    std::iota(kept.begin(), kept.end(), end);
    own.text.keep(first, kept);
    own.text.is_worn = true;
  }

  /// A tree, of which one path is kept: within the step, or after it.
  void draft() {
    auto& [id, own] = any();
    const Index start = own.text.length();
    if (start == 0 || !own.text.marks.empty()) return;
    std::vector<Index> parents;
    for (Index node = 0, count = 2 + below(10); node < count; ++node) {
      parents.push_back(below(node + 1) - 1);
    }
    Text text = own.text;
    text.add(random_ids(std::ssize(parents)), parents);
    const std::vector<Feed> feeds{{id, &text, std::ssize(parents), parents}};
    if (!cache_.can_begin(PlainModel::batch_of(feeds))) return release();
    std::vector<Index> path;
    for (Index node = below(std::ssize(parents)); node >= 0; node = parents[to_size(node)]) {
      path.insert(path.begin(), start + node);
    }
    Step step = PlainModel::begin(cache_, feeds);
    model_.run(step, feeds);
    text.keep(start, path);
    const bool is_within = model_.has_states() || below(2) == 0;
    if (is_within) step.keep(id, start, path);
    model_.write_states(step, id, text);
    step.commit();
    if (!is_within) cache_.keep(id, start, path);
    own = {text};
  }

  void reload() {
    const auto [id, own] = any();
    save_prompt(folder_ / "prompt", cache_, id);
    const std::vector<std::uint32_t> before = model_.stored_bits(cache_, id);
    if (below(2) == 0) cache_.drop_prefixes();
    if (!can_load_prompt(folder_ / "prompt", cache_, id)) {
      EXPECT_THROW(load_prompt(folder_ / "prompt", cache_, id), CapacityError);
      return;
    }
    EXPECT_EQ(load_prompt(folder_ / "prompt", cache_, id).length, own.text.length());
    EXPECT_TRUE(model_.stored_bits(cache_, id) == before);
  }

  /// Prompts and decoding together. Some steps are dropped halfway.
  void step() {
    std::map<Index, Sequence> after;
    std::vector<Feed> feeds;
    for (const auto& [id, own] : live_) {
      if (below(4) == 0 || own.text.length() > 700) continue;
      Sequence& next = after[id] = own;
      const Ids ids = own.waiting.empty() ? random_ids(below(8) == 0 ? below(9) : 1) : own.waiting;
      Index count = std::min<Index>(std::ssize(ids), 200);
      if (below(8) > 0) count = std::min(count, cache_.step_size(id, ids));
      next.text.add(part_of(ids, 0, count));
      next.waiting = part_of(ids, count, std::ssize(ids));
      feeds.push_back({id, &next.text, count});
    }
    if (!cache_.can_begin(PlainModel::batch_of(feeds))) {
      const Index used = cache_.bytes_used();
      EXPECT_THROW(PlainModel::begin(cache_, feeds).undo(), CapacityError);
      EXPECT_EQ(cache_.bytes_used(), used);
      return release();
    }
    if (below(8) == 0) drop_step(feeds);
    Step step = PlainModel::begin(cache_, feeds);
    EXPECT_LE(cache_.bytes_used(), cache_.bytes());
    model_.run(step, feeds);
    step.commit();
    for (const auto& [id, next] : after) live_[id] = next;
  }

  void drop_step(std::vector<Feed> feeds) {
    std::vector<Text> others(feeds.size());
    std::vector<std::vector<std::uint32_t>> before;
    for (std::size_t i = 0; i < feeds.size(); ++i) {
      others[i] = live_[feeds[i].id].text;
      others[i].add(random_ids(feeds[i].count));
      feeds[i].text = &others[i];
      before.push_back(model_.stored_bits(cache_, feeds[i].id));
    }
    {
      Step step = PlainModel::begin(cache_, feeds);
      model_.run(step, feeds, below(model_.layers() + 1));
    }
    for (std::size_t i = 0; i < feeds.size(); ++i) {
      EXPECT_TRUE(model_.stored_bits(cache_, feeds[i].id) == before[i]);
    }
  }

  const PlainModel& model_;
  std::mt19937 random_;
  ModelCache cache_;
  std::map<Index, Sequence> live_;
  std::vector<Text> earlier_;
  Index next_id_ = 0;
  Folder folder_;
};

class ModelServer : public EachModel {};

/// With --gtest_shuffle, each repetition has other seeds.
TEST_P(ModelServer, AgreesWithAPlainModel) {
  const bool varies = GTEST_FLAG_GET(shuffle);
  const int first = varies ? 3 * ::testing::UnitTest::GetInstance()->random_seed() : 0;
  Index reused = 0;
  Index evictions = 0;
  for (int seed = first; seed < first + 3; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    RandomServer server(model, static_cast<unsigned>(seed));
    server.run(400);
    reused += server.reused;
    evictions += server.evictions;
  }
  EXPECT_GT(reused, 500);
  EXPECT_GT(evictions, 10);
}

INSTANTIATE_TEST_SUITE_P(, ModelServer, ::testing::ValuesIn(all_models),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace kvattn::tests
