// How much of a prompt a `ModelCache` reuses. The plain model checks that it is the right prefix.
#include "model/plain_model.hpp"

namespace kvattn::tests {
namespace {

class ModelPrefix : public EachModel {
 protected:
  ModelCache cache = model.cache();
  const Ids system = ids_from(0, 700);
};

TEST_P(ModelPrefix, RequestsFromTheThirdOnReuseTheSystemPrompt) {
  for (int i = 0; i < 5; ++i) {
    const Index reused =
        model.serve(cache, system + ids_from(1000 * (i + 1), 300), ids_from(0, 90));
    EXPECT_LE(reused, i == 0 ? 0 : 700);
    EXPECT_GE(reused, i < 2 ? 0 : 640) << "request " << i;
  }
}

TEST_P(ModelPrefix, TheSystemPromptOutlivesItsRequestsInATightBudget) {
  cache = model.cache(2 * ModelCache::bytes_for(model.specs(), 1100, 1000));
  for (int i = 0; i < 8; ++i) {
    const Index reused =
        model.serve(cache, system + ids_from(1000 * (i + 1), 300), ids_from(0, 90));
    EXPECT_GE(reused, i < 2 ? 0 : 640) << "request " << i;
  }
}

TEST_P(ModelPrefix, ATurnGoesOnFromTheLastOneOrFromItsPrompt) {
  const Ids answer = ids_from(5000, 300);
  model.serve(cache, system, answer);
  EXPECT_EQ(model.serve(cache, system + answer + ids_from(9000, 20)), 1000);
  // A template may drop the answer's reasoning, and change the prompt's last tokens.
  EXPECT_GE(model.serve(cache, part_of(system, 0, 695) + ids_from(7000, 50)), 700 - 128);
}

TEST_P(ModelPrefix, ALiveSequenceIsReusedAndTheLastIdNever) {
  Text first;
  model.start(cache, 1, first, system);
  Text second;
  EXPECT_EQ(model.start(cache, 2, second, system + Ids{5}), 700);
  Text third;
  const Index reused = model.start(cache, 3, third, system);
  EXPECT_LT(reused, 700);
  EXPECT_GE(reused, 700 - 128);
  model.feed(cache, 1, first, {6, 7});
}

TEST_P(ModelPrefix, AnEditInALongPromptGoesOnFromAnInterval) {
  cache = model.cache(Index{256} << 20, 128);
  model.serve(cache, system);
  EXPECT_GE(model.serve(cache, part_of(system, 0, 300) + ids_from(9000, 9)), 256);
}

TEST_P(ModelPrefix, ScopesNeverShare) {
  model.serve(cache, system, {}, {.scope = -7});
  EXPECT_EQ(model.serve(cache, system + Ids{1}), 0);
  EXPECT_EQ(model.serve(cache, system + Ids{1}, {}, {.scope = Index{1} << 40}), 0);
  EXPECT_EQ(model.serve(cache, system + Ids{1}, {}, {.scope = -7}), 700);
}

TEST_P(ModelPrefix, MarkedTokensMatchWholeAndByTheirKey) {
  const auto reused = [&](const Ids& prompt, const std::vector<TokenMark>& marks) {
    return model.serve(cache, prompt, {}, {.marks = marks});
  };
  reused(system, {{256, 400, 11}});
  EXPECT_EQ(reused(system + Ids{1}, {{256, 400, 11}}), 700);
  EXPECT_EQ(reused(system + Ids{1}, {{256, 400, 12}}), 256);
  EXPECT_EQ(reused(system + Ids{1}, {{256, 401, 11}}), 256);
  EXPECT_EQ(reused(system + Ids{1}, {}), 256);
  EXPECT_EQ(reused(part_of(system, 0, 390) + Ids(30), {{256, 400, 11}}), 256);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(reused(system + Ids{1}, {{256, 400, 0}}), 256);
}

TEST_P(ModelPrefix, ALaterTurnCanBeMarked) {
  Text text;
  model.start(cache, 0, text, part_of(system, 0, 256));
  expect_refused("mark.first is 255", [&] { cache.mark(0, {255, 300, 1}); });
  cache.mark(0, text.marks.emplace_back(TokenMark{256, 300, 1}));
  expect_refused("marked already", [&] { cache.mark(0, {299, 301, 1}); });
  model.feed(cache, 0, text, part_of(system, 256, 700));
  EXPECT_EQ(cache.reusable(system + Ids{1}), 256);
  EXPECT_EQ(cache.reusable(system + Ids{1}, text.options()), 700);
}

TEST_P(ModelPrefix, TheLeastRecentlyUsedGoesFirst) {
  const auto prompt = [](int i) { return ids_from(1000 * i, 31); };  // too short for a checkpoint
  for (int i = 0; i < 20; ++i) model.serve(cache, prompt(i));
  cache = model.cache(cache.bytes_used() + ModelCache::bytes_for(model.specs(), 32));
  Text text;
  model.start(cache, 0, text, prompt(99));
  for (int i = 0; i < 60; ++i) {
    model.serve(cache, prompt(i));
    EXPECT_EQ(cache.create(1, prompt(0) + Ids{1}), 31);
    cache.release(1);
  }
  EXPECT_EQ(cache.reusable(prompt(1) + Ids{1}), 0);
  EXPECT_EQ(cache.reusable(prompt(59) + Ids{1}), 31);
  model.feed(cache, 0, text, {1});
}

TEST_P(ModelPrefix, ACutReachesACheckpointExactly) {
  Text text;
  model.start(cache, 0, text, part_of(system, 0, 100));
  ASSERT_TRUE(cache.checkpoint(0));
  model.feed(cache, 0, text, part_of(system, 100, 700));
  ASSERT_TRUE(cache.can_truncate(0, 100));
  cache.truncate(0, 100);
  text.keep(100, {});
  model.feed(cache, 0, text, ids_from(9000, 100));
  EXPECT_EQ(cache.reusable(text.ids + Ids{1}), 200);
}

INSTANTIATE_TEST_SUITE_P(, ModelPrefix, ::testing::ValuesIn(all_models),
                         ::testing::PrintToStringParamName());

TEST(ModelReuse, PlainLayersGoOnFromAnyTokenAndAreEvictedFromTheEnd) {
  const PlainModel model = full_model();
  ModelCache cache = model.cache(ModelCache::bytes_for(model.specs(), 1000, 1000));
  model.serve(cache, ids_from(0, 1000));
  EXPECT_EQ(cache.reusable(ids_from(0, 333) + Ids{-1}), 333);
  model.serve(cache, ids_from(5000, 400));
  EXPECT_GE(cache.reusable(ids_from(0, 1000)), 512);
  EXPECT_LT(cache.reusable(ids_from(0, 1000)), 999);
}

TEST(ModelReuse, SharingItsFirstTokensDoesNotKeepAPromptRecent) {
  const PlainModel model = full_model();
  ModelCache cache = model.cache(ModelCache::bytes_for(model.specs(), 1500, 1000));
  const Ids start = ids_from(0, 3);
  model.serve(cache, start + ids_from(1000, 1000));
  const Ids chat = start + ids_from(5000, 400);
  model.serve(cache, chat);
  for (int i = 0; i < 8; ++i) model.serve(cache, start + Ids(60, -i));
  EXPECT_EQ(cache.reusable(chat + Ids{1}), 403);
  EXPECT_LT(cache.reusable(start + ids_from(1000, 1000)), 900);
}

TEST(ModelReuse, ChatsThatTakeTurnsNeedTwoCheckpointsEach) {
  constexpr Index state = 1 << 16;
  const PlainModel model{{.state_bytes = state}};
  ModelCache cache = model.cache((2 * 10 + 6) * state);
  std::vector<Ids> chats(10);
  for (int turn = 0; turn < 5; ++turn) {
    for (int i = 0; i < 10; ++i) {
      Ids& chat = chats[to_size(i)];
      const Index old = std::ssize(chat);
      chat = chat + Ids(130, i);
      EXPECT_EQ(model.serve(cache, chat, Ids(40, -1)), old) << "turn " << turn;
      chat = chat + Ids(40, -1);
    }
  }
}

TEST(ModelReuse, APathThatHadLeftTheTailIsNotOffered) {
  for (const auto& [config, start] : {std::pair{"u8", 63}, {"compact4", 4}}) {
    const PlainModel model{{config}};
    ModelCache cache = model.cache();
    Text text;
    model.start(cache, 0, text, ids_from(0, start));
    std::vector<Feed> feeds{{0, &text, 250, std::vector<Index>(250)}};
    feeds[0].parents[0] = feeds[0].parents[1] = -1;
    text.add(ids_from(500, 250), feeds[0].parents);
    Step step = PlainModel::begin(cache, feeds);
    model.run(step, feeds);
    step.commit();
    cache.keep(0, start, {start, start + 20});
    text.keep(start, {start, start + 20});
    EXPECT_LE(model.serve(cache, text.ids + Ids{1}), start + 1);
  }
}

TEST(ModelReuse, PromptsOfOneBatchShowWhereTheyPart) {
  const PlainModel model = compact_model();
  ModelCache cache = model.cache();
  Text texts[2];
  for (const int i : {0, 1}) {
    texts[i].add(ids_from(0, 300) + ids_from(1000 * (i + 1), 400));
    cache.create(i, texts[i].ids);
  }
  const std::vector<Feed> feeds{{0, &texts[0], 700}, {1, &texts[1], 700}};
  Step step = PlainModel::begin(cache, feeds);
  model.run(step, feeds);
  EXPECT_EQ(cache.reusable(texts[0].ids), 0);
  step.commit();
  EXPECT_EQ(model.serve(cache, ids_from(0, 300) + Ids{-1}), 300);
}

TEST(ModelReuse, WhatAnEraseChangedIsNotOffered) {
  const PlainModel model = full_model();
  ModelCache cache = model.cache();
  Text text;
  model.start(cache, 0, text, ids_from(0, 200));
  cache.erase(0, 50, 60);
  const Ids left = ids_from(0, 50) + ids_from(60, 140);
  EXPECT_EQ(cache.reusable(left), 50);
  EXPECT_FALSE(cache.checkpoint(0));
  cache.release(0);
  EXPECT_EQ(model.serve(cache, left), 50);
}

TEST(ModelReuse, WhatFollowsACutThatLostAccuracyIsNotOffered) {
  const PlainModel model{{"compact4"}};
  ModelCache cache = model.cache();
  Text text;
  model.start(cache, 0, text, ids_from(0, 600));
  cache.truncate(0, 200);
  text.keep(200, {});
  text.is_worn = true;
  model.feed(cache, 0, text, ids_from(1000, 300));
  EXPECT_LE(model.serve(cache, text.ids + Ids{1}), 16);
}

TEST(ModelReuse, OnlyAPathOfADraftTreeIsOffered) {
  const PlainModel model = compact_model();
  for (const std::vector<Index>& kept : {std::vector<Index>{126, 128, 129}, {126, 127, 129}}) {
    ModelCache cache = model.cache();
    Text text;
    model.start(cache, 0, text, ids_from(0, 126));
    const std::vector<Feed> feeds{{0, &text, 4, {-1, 0, 0, 2}}};
    text.add(ids_from(500, 4), feeds[0].parents);
    Step step = PlainModel::begin(cache, feeds);
    model.run(step, feeds);
    step.commit();
    EXPECT_EQ(cache.reusable(text.ids + Ids{1}), 128);
    cache.fork(0, 1);
    cache.keep(1, 126, kept);
    text.keep(126, kept);
    EXPECT_EQ(model.serve(cache, text.ids + Ids{1}), kept[1] == 128 ? 129 : 128);
  }
}

TEST(ModelReuse, TokensThatSawLaterOnesAreOfferedOnlyIfSomeAreMarked) {
  const Tensor rows(50, 1, 32, 1);
  Tensor outputs = rows;
  const TokenMark image[] = {{10, 30, 7}};
  for (const CreateOptions& options : {CreateOptions{}, {.marks = image}}) {
    ModelCache cache({layer_spec<Store<F16>>({1, 32})}, {1 << 20});
    cache.create(0, {}, options);
    Step step = cache.begin(0, ids_from(0, 50));
    step.attend(0, rows, rows, rows, outputs, {.causal = false});
    step.commit();
    EXPECT_EQ(cache.reusable(ids_from(0, 51), options), options.marks.empty() ? 0 : 50);
  }
}

TEST(ModelReuse, ALongChatOfEditedTurnsMakesADeepTree) {
  ModelCache cache({state_spec(1)}, {Index{1} << 28});
  Ids prompt;
  for (int turn = 0; turn < 3000; ++turn) {
    prompt.push_back(turn);
    ASSERT_EQ(cache.create(0, prompt), turn);
    for (const std::int32_t id : {turn, -1}) {
      Step step = cache.begin(0, {id});
      step.state(0, 0);
      step.commit();
      cache.checkpoint(0);
    }
    cache.release(0);
  }
  EXPECT_EQ(cache.reusable(ids_from(0, 1234) + Ids{-1, -1}), 1235);
}

}  // namespace
}  // namespace kvattn::tests
