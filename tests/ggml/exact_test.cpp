// The exact tokens that the preloaded library keeps beside a coarse cache.
#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "small_engine.hpp"

namespace kvattn::tests {
namespace {

/// With the mask alone, and with row lists if ggml has them.
template <class Test>
void for_both_layouts(EngineSpec spec, Test test) {
  for (const bool has_lists : {false, true}) {
    if (has_lists && flash_attention_with_rows() == nullptr) continue;
    spec.has_lists = has_lists;
    SmallEngine engine(spec);
    test(engine);
  }
}

TEST(Exact, AreAPromptAndAChatsFirstAndLatestTokensInEveryCoarseType) {
  const std::pair<ggml_type, ggml_type> mixes[] = {{GGML_TYPE_Q4_0, GGML_TYPE_Q4_0},
                                                   {GGML_TYPE_Q4_1, GGML_TYPE_Q5_0},
                                                   {GGML_TYPE_Q5_1, GGML_TYPE_Q4_1},
                                                   {GGML_TYPE_Q8_0, GGML_TYPE_IQ4_NL},
                                                   {GGML_TYPE_Q4_0, GGML_TYPE_F16}};
  for (const auto& [keys, values] : mixes) {
    for_both_layouts({.keys = keys, .values = values, .cells = 512}, [](SmallEngine& engine) {
      for (const Index count : {1, 200, 100, 1, 1, 3, 1}) engine.step({{0, count}});
    });
  }
}

TEST(Exact, ServeValuesThatAreTheKeys) {
  for_both_layouts({.is_latent = true, .cells = 512}, [](SmallEngine& engine) {
    for (const Index count : {200, 1, 1}) engine.step({{0, count}});
  });
}

TEST(Exact, StayWithChatsThatWaitForALongPrompt) {
  for_both_layouts({.cells = 3072}, [](SmallEngine& engine) {
    const SmallEngine::Batch all = {{0, 1}, {1, 1}, {2, 1}, {3, 1}};
    for (int chat = 0; chat < 4; ++chat) engine.step({{chat, 160}});
    engine.step(all);
    for (int batch = 0; batch < 4; ++batch) engine.step({{4, 512}});
    engine.step(all);
  });
}

TEST(Exact, AreFoundAgainWhenAChatIsRestoredToOtherCells) {
  for_both_layouts({.cells = 1024}, [](SmallEngine& engine) {
    std::map<int, SmallEngine::Saved> saved;
    for (int turn = 0; turn < 12; ++turn) {
      const int chat = turn % 3;
      engine.step({{9, 1 + turn}});  // which takes some of the cells that the last chat had
      if (saved.contains(chat)) engine.restore(chat, saved[chat]);
      engine.step({{chat, turn < 3 ? 200 + 30 * chat : 3}});
      engine.step({{chat, 1}});
      saved[chat] = engine.save(chat);
      engine.chats.erase(chat);
    }
  });
}

TEST(Exact, KeepTheirOrderWhenOnlyAChatsFirstCellsWereReused) {
  for_both_layouts({.cells = 768}, [](SmallEngine& engine) {
    engine.step({{0, 300}});
    const SmallEngine::Saved saved = engine.save(0);
    engine.chats.erase(0);
    engine.step({{1, 200}});
    engine.chats.erase(1);
    engine.restore(0, saved);
    for (const Index count : {1, 100, 100, 1}) engine.step({{0, count}});
  });
}

TEST(Exact, ServeBothAChatAndItsCopy) {
  for_both_layouts({.cells = 512}, [](SmallEngine& engine) {
    engine.step({{0, 200}});
    engine.restore(1, engine.save(0));
    for (int step = 0; step < 3; ++step) engine.step({{0, 1}, {1, 1}});
  });
}

TEST(Exact, AreSharedEvenlyAmongManyChats) {
  for_both_layouts({}, [](SmallEngine& engine) {
    SmallEngine::Batch batch;
    for (int chat = 0; chat < 12; ++chat) batch[chat] = 40;
    engine.latest_tokens = 1152 / 12 - 16;
    for (int step = 0; step < 4; ++step) engine.step(batch);
  });
}

TEST(Exact, OfACacheThatIsOutOfUseAreForgotten) {
  SmallEngine earlier({.cells = 256});
  SmallEngine later({.cells = 256});
  const auto run_later = [&](int steps) {
    std::swap(earlier.backend, later.backend);
    for (int step = 0; step < steps; ++step) later.step({{0, 1}});
    std::swap(earlier.backend, later.backend);
  };
  earlier.step({{0, 50}});
  run_later(60);
  earlier.step({{0, 1}});
  run_later(70);
  for (SmallEngine::Token& token : earlier.chats[0]) token.is_exact = false;
  earlier.step({{0, 1}});
}

TEST(Exact, AreLeftOutForNumbersThatNoHalfHolds) {
  SmallEngine engine({.cells = 256});
  engine.step({{0, 20}});
  engine.size_of_values = 3e5F;
  engine.step({{0, 3}});
  engine.size_of_values = 1;
  engine.step({{0, 1}});
}

TEST(Exact, OfOneContextAreNotThoseOfAnother) {
  SmallEngine engine({.cells = 256});
  engine.step({{0, 50}});
  ggml_backend_ptr other(ggml_backend_cpu_init());
  std::swap(engine.backend, other);
  engine.chats[0].clear();
  engine.step({{0, 40}});
  std::swap(engine.backend, other);
  for (SmallEngine::Token& token : engine.chats[0]) token.is_exact = false;
  engine.step({{0, 1}});
}

void take_a_random_step(SmallEngine& engine, std::mt19937& random) {
  const int chat = static_cast<int>(random() % 4);
  std::vector<SmallEngine::Token>& tokens = engine.chats[chat];
  const std::size_t kind = tokens.size() > 400 ? 0 : random() % 12;
  if (kind == 0) {  // a slot is reused, with some of its prompt
    tokens.resize(random() % (tokens.size() / 2 + 1));
  } else if (kind == 1) {  // a draft is rejected
    tokens.resize(tokens.size() - std::min<std::size_t>(tokens.size(), 5));
  } else if (kind == 2 && !tokens.empty()) {  // a shift turns the later keys
    for (std::size_t i = random() % tokens.size(); i < tokens.size(); ++i) {
      engine.overwrite(tokens[i], 0);
    }
  } else if (kind == 3 && !tokens.empty()) {  // a restored state differs in one value
    engine.overwrite(tokens[random() % tokens.size()], 1);
  } else if (kind == 4) {
    engine.step({{chat, static_cast<Index>(1 + random() % 100)}});
  } else {
    const Index count = kind == 5 ? 4 : 1;
    engine.step({{chat, count}, {(chat + 1) % 4, count}});
  }
}

TEST(Exact, AreNeverStaleInALongHistory) {
  for_both_layouts({}, [](SmallEngine& engine) {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same history in each run
    for (int step = 0; step < 400 && !::testing::Test::HasFailure(); ++step) {
      SCOPED_TRACE(step);
      take_a_random_step(engine, random);
    }
  });
}

#ifdef KVATTN_COUNTS_ALLOCATIONS
Index resident_bytes() {
  malloc_trim(0);  // or freeing anything might return what the test itself had freed
  Index pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(Exact, TakeBoundedMemoryWhichIsFreedWithTheContext) {
  constexpr Index heads = 16;
  constexpr Index batch = 144;
  SmallEngine engine({.cells = 20 * batch, .heads = heads});
  for (int chat = 0; chat < 20; ++chat) engine.step({{chat, batch}});
  const Index before = resident_bytes();
  engine.backend.reset();
  const Index token_bytes = 2 * heads * (64 + 18);
  const Index freed = before - resident_bytes();
  EXPECT_GE(freed, 2 * 1152 * token_bytes);
  EXPECT_LE(freed, (2 * 1152 + batch) * token_bytes * 5 / 4 + (2 << 20));
}
#endif

}  // namespace
}  // namespace kvattn::tests
