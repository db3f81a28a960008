// The C interface refuses every null or malformed argument, and its structs stay as they are.
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "c/support.hpp"

namespace kvattn::tests::c_interface {
namespace {

// Compiled programs rely on these. A struct may only grow at its end, which has no padding.
#define KVATTN_ENDS_WITH(Struct, field, offset) \
  static_assert(sizeof(void*) != 8 ||           \
                (offsetof(Struct, field) == (offset) && sizeof(Struct) == (offset) + 8))
KVATTN_ENDS_WITH(kvattn_tensor, item_stride, 72);
KVATTN_ENDS_WITH(kvattn_request, parents, 48);
KVATTN_ENDS_WITH(kvattn_options, lse, 56);
KVATTN_ENDS_WITH(kvattn_layer, state_bytes, 72);
KVATTN_ENDS_WITH(kvattn_budget, checkpoint_every, 16);
KVATTN_ENDS_WITH(kvattn_mark, key, 24);
KVATTN_ENDS_WITH(kvattn_prompt, mark_count, 40);
KVATTN_ENDS_WITH(kvattn_file, fingerprint, 24);
KVATTN_ENDS_WITH(kvattn_pages, stride, 88);
KVATTN_ENDS_WITH(kvattn_tables, stride, 32);

/// A valid argument of each kind, and an open step of one token.
class CRefusals : public ::testing::Test {
 protected:
  void SetUp() override {
    layer.heads = pages.heads = request.queries = tables.sequences = 1;
    layer.key_dim = pages.key_dim = 32;
    budget.bytes = 1 << 20;
    tables.lengths = &length;
    file.path = "missing.kv";
    ASSERT_TRUE(succeeds(kvattn_cache_new(&layer, 1, &budget, &cache.handle)));
    ASSERT_TRUE(succeeds(kvattn_sequence_create(cache, 0, &prompt, &number)));
    ASSERT_TRUE(succeeds(kvattn_step_begin(cache, &request, 1, &id, 1, &step.handle)));
    const kvattn_tensor key_array = kvattn_rows(memory[2], KVATTN_F32, 1, 1, 32);
    const kvattn_tensor value_array = kvattn_rows(memory[3], KVATTN_F32, 1, 1, 32);
    ASSERT_TRUE(succeeds(kvattn_view_arrays(&key_array, &value_array, &view.handle)));
  }

  kvattn_status* attend() {
    return kvattn_attend(view, &tables, &request, 1, &in, &out, &options, nullptr);
  }
  kvattn_status* measure() { return kvattn_cache_bytes_for(&layer, 1, 1, 1, &number); }

  /// `call` fails with these words while the field has that value, and otherwise succeeds.
  template <class Field, class Value>
  void expect_refused(const char* words, Field& field, Value value,
                      kvattn_status* (CRefusals::*call)() = &CRefusals::attend) {
    const Field old = std::exchange(field, static_cast<Field>(value));
    EXPECT_TRUE(is_refused(words, (this->*call)())) << words;
    field = old;
    EXPECT_TRUE(succeeds((this->*call)())) << words;
  }

  template <class Field, class Value>
  void expect_bad_layer(const char* words, Field& field, Value value) {
    expect_refused(words, field, value, &CRefusals::measure);
  }

  float memory[4][32] = {};
  kvattn_tensor in = kvattn_rows(memory[0], KVATTN_F32, 1, 1, 32);
  kvattn_tensor out = kvattn_rows(memory[1], KVATTN_F32, 1, 1, 32);
  kvattn_layer layer = sized<kvattn_layer>();
  kvattn_budget budget = sized<kvattn_budget>();
  kvattn_prompt prompt = sized<kvattn_prompt>();
  kvattn_request request = sized<kvattn_request>();
  kvattn_options options = sized<kvattn_options>();
  kvattn_file file = sized<kvattn_file>();
  kvattn_pages pages = sized<kvattn_pages>();
  kvattn_tables tables = sized<kvattn_tables>();
  std::int32_t id = 0;
  std::int64_t length = 1;
  std::int64_t number = 0;
  OwnedCache cache;
  OwnedStep step;
  OwnedView view;
};

/// Calls `function` once for each argument that is a pointer, with that one null. An optional one
/// is given as `nullptr`, and skipped.
template <class... Parameter, class... Argument>
void expect_nulls_refused(kvattn_status* (*function)(Parameter...), Argument... arguments) {
  const auto with_null = [&]<std::size_t... I>(std::size_t nulled, std::index_sequence<I...>) {
    return function((I == nulled ? Parameter{} : Parameter(arguments))...);
  };
  constexpr bool is_needed[] = {std::is_pointer_v<Argument>...};
  for (std::size_t i = 0; i < sizeof...(Argument); ++i) {
    if (!is_needed[i]) continue;
    EXPECT_TRUE(is_refused("null", with_null(i, std::index_sequence_for<Argument...>{}))) << i;
  }
}

TEST_F(CRefusals, NullPointers) {
  OwnedCache new_cache;
  OwnedStep new_step;
  OwnedThreads threads;
  OwnedView new_view;
  const char* name = nullptr;
  void* state = nullptr;
  const kvattn_run run = [](void*, std::int32_t, kvattn_task, void*) {};
  expect_nulls_refused(kvattn_isa, &name);
  expect_nulls_refused(kvattn_threads_new, 1, &threads.handle);
  expect_nulls_refused(kvattn_threads_wrap, 1, run, nullptr, &threads.handle);
  expect_nulls_refused(kvattn_cache_new, &layer, 1, &budget, &new_cache.handle);
  expect_nulls_refused(kvattn_cache_bytes_for, &layer, 1, 1, 1, &number);
  expect_nulls_refused(kvattn_cache_bytes, cache.handle, &number, &number);
  expect_nulls_refused(kvattn_cache_drop_prefixes, cache.handle);
  expect_nulls_refused(kvattn_sequence_create, cache.handle, 1, &prompt, &number);
  expect_nulls_refused(kvattn_sequence_fork, cache.handle, 0, 1);
  expect_nulls_refused(kvattn_sequence_truncate, cache.handle, 0, 0);
  expect_nulls_refused(kvattn_sequence_release, cache.handle, 0);
  expect_nulls_refused(kvattn_sequence_length, cache.handle, 0, &number);
  expect_nulls_refused(kvattn_sequence_step_size, cache.handle, 0, &id, 1, &number);
  expect_nulls_refused(kvattn_sequence_save, cache.handle, 0, &file);
  expect_nulls_refused(kvattn_sequence_load, cache.handle, 0, &file);
  expect_nulls_refused(kvattn_step_begin, cache.handle, &request, 1, &id, 1, &new_step.handle);
  expect_nulls_refused(kvattn_step_attend, step.handle, 0, nullptr, nullptr, &in, &out, nullptr,
                       nullptr);
  expect_nulls_refused(kvattn_step_state, step.handle, 0, 0, &state);
  expect_nulls_refused(kvattn_step_keep, step.handle, 0, 0, &number, 1);
  expect_nulls_refused(kvattn_step_commit, step.handle);
  expect_nulls_refused(kvattn_view_arrays, &in, &out, &new_view.handle);
  expect_nulls_refused(kvattn_page_bytes, &pages, &number, &number);
  expect_nulls_refused(kvattn_view_pages, &pages, &new_view.handle);
  expect_nulls_refused(kvattn_write, view.handle, &tables, &request, 1, &in, nullptr, nullptr);
  expect_nulls_refused(kvattn_attend, view.handle, &tables, &request, 1, &in, &out, nullptr,
                       nullptr);

  EXPECT_TRUE(is_refused("keys", kvattn_step_attend(step, 0, nullptr, &in, &in, &out, {}, {})));
  EXPECT_TRUE(is_refused("values", kvattn_step_attend(step, 0, &in, nullptr, &in, &out, {}, {})));
  file.path = nullptr;
  EXPECT_TRUE(is_refused("file.path is null", kvattn_sequence_save(cache, 0, &file)));
  EXPECT_TRUE(is_refused("sequence", kvattn_sequence_length(cache, 1, &number)));  // none started
}

TEST_F(CRefusals, MalformedTensors) {
  expect_refused("struct_size of queries is 8", in.struct_size, 8);
  expect_refused("struct_size of queries is 84", in.struct_size, 84);
  expect_refused("struct_size of outputs is 4294967288", out.struct_size, -8);
  expect_refused("type of queries is 0", in.type, 0);
  expect_refused("type of outputs is 4", out.type, KVATTN_BOOL);
  expect_refused("queries are null", in.data, nullptr);
  expect_refused("extent -1", in.heads, -1);
  expect_refused("extent -1", in.items, -1);
  expect_refused("address space", in.tokens, INT64_MAX);
  expect_refused("address space", in.dim_stride, INT64_MIN);
  expect_refused("overlap", out.data, memory[0]);
}

TEST_F(CRefusals, ItemsThatCannotBePacked) {
  in = kvattn_rows(memory[1], KVATTN_F32, 2, 1, 32);
  in.token_stride = -32;
  in.items = 2;
  EXPECT_TRUE(is_refused("set item_stride", attend()));
}

TEST_F(CRefusals, LatentValuesInAnotherLayout) {
  kvattn_tensor keys = kvattn_rows(memory, KVATTN_F32, 2, 2, 16);
  keys.items = 2;
  kvattn_tensor values = keys;
  values.dim = 8;
  const auto view_of = [&](const kvattn_tensor& given) {
    OwnedView latent;
    return kvattn_view_arrays(&keys, &given, &latent.handle);
  };
  EXPECT_TRUE(succeeds(view_of(values)));
  using T = kvattn_tensor;
  for (const auto field : {&T::tokens, &T::heads, &T::items, &T::token_stride, &T::head_stride,
                           &T::dim_stride, &T::item_stride}) {
    kvattn_tensor other = values;
    other.*field = 3;
    EXPECT_TRUE(is_refused("only their dim may differ", view_of(other)));
  }
  values.token_stride = 32;
  values.head_stride = 16;
  values.dim_stride = 1;
  values.item_stride = 64;
  EXPECT_TRUE(succeeds(view_of(values)));
}

TEST_F(CRefusals, MalformedRequestsAndOptions) {
  expect_refused("`reserved` of requests", request.reserved, 1);
  expect_refused("sequence is 1", request.sequence, 1);
  expect_refused("is -1", request.queries, -1);
  expect_refused("non_causal is 2", options.non_causal, 2);
  expect_refused("arithmetic is 3", options.arithmetic, 3);
  expect_refused("window", options.window, -1);
  expect_refused("scale", options.scale, std::nanf(""));
  expect_refused("tables.sequences is 0", tables.sequences, 0);
  expect_refused("tables.lengths is null", tables.lengths, nullptr);
  expect_refused("tables.pages is null", tables.stride, 1);
  expect_refused("tables.stride is 0", tables.pages, &id);
  kvattn_tensor bias = kvattn_rows(memory[0], KVATTN_BOOL, 1, 1, 1);
  request.bias = &bias;
  expect_refused("bias is null", bias.data, nullptr);
  expect_refused("items in a bias", bias.items, 2);

  kvattn_request two[] = {request, request};
  two[1].struct_size = 0;
  OwnedStep other;
  EXPECT_TRUE(is_refused("requests[1]", kvattn_step_begin(cache, two, 2, &id, 1, &other.handle)));
  EXPECT_TRUE(is_refused("count of ids", kvattn_step_begin(cache, two, 1, &id, -1, &other.handle)));
}

TEST_F(CRefusals, MalformedLayersAndThreads) {
  expect_bad_layer("kind is 3", layer.kind, 3);
  expect_bad_layer("another kind", layer.kind, KVATTN_LAYER_STATE);
  expect_bad_layer("another kind", layer.owner, 1);
  expect_bad_layer("another kind", layer.state_bytes, 8);
  expect_bad_layer("u7", layer.format, "u7");
  expect_bad_layer("heads", layer.heads, 0);
  OwnedThreads threads;
  EXPECT_TRUE(is_refused("from 1 to 1024", kvattn_threads_new(0, &threads.handle)));
  EXPECT_TRUE(is_refused("from 1 to 1024", kvattn_threads_new(1025, &threads.handle)));
}

/// Counts the shares from 1 in the call at which `*context` has counted down to 0.
void run_with_one_slip(void* context, std::int32_t shares, kvattn_task task, void* work) {
  const int first = (*static_cast<int*>(context))-- == 0 ? 1 : 0;
  for (int i = 0; i < shares; ++i) task(work, first + i);
}

TEST_F(CRefusals, ThreadsThatMissAShare) {
  constexpr int tokens = 200;
  layer.format = "u8";
  layer.heads = 8;
  layer.key_dim = 128;
  budget.bytes = 1 << 24;
  request.queries = tokens;
  const std::vector<std::int32_t> ids(tokens);
  std::vector<float> inputs(std::size_t{tokens} * 8 * 128);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = static_cast<float>(i % 101) / 101;
  std::vector<float> expected(inputs.size());
  std::vector<float> result(inputs.size());
  in = kvattn_rows(inputs.data(), KVATTN_F32, tokens, 8, 128);
  int countdown = 0;
  OwnedCache large;
  OwnedThreads threads;
  ASSERT_TRUE(succeeds(kvattn_threads_wrap(2, run_with_one_slip, &countdown, &threads.handle)));
  ASSERT_TRUE(succeeds(kvattn_cache_new(&layer, 1, &budget, &large.handle)));
  ASSERT_TRUE(succeeds(kvattn_sequence_create(large, 0, &prompt, &number)));
  const auto attend_into = [&](kvattn_step* open, std::vector<float>& outputs) {
    out = kvattn_rows(outputs.data(), KVATTN_F32, tokens, 8, 128);
    return kvattn_step_attend(open, 0, &in, &in, &in, &out, nullptr, threads);
  };

  countdown = -1;
  {
    OwnedStep open;
    ASSERT_TRUE(succeeds(kvattn_step_begin(large, &request, 1, ids.data(), tokens, &open.handle)));
    ASSERT_TRUE(succeeds(attend_into(open, expected)));
  }
  const int calls = -1 - countdown;
  ASSERT_GT(calls, 1);
  for (int slip = 0; slip < calls; ++slip) {
    OwnedStep open;
    ASSERT_TRUE(succeeds(kvattn_step_begin(large, &request, 1, ids.data(), tokens, &open.handle)));
    countdown = slip;
    EXPECT_TRUE(is_refused("after 1 of 2 shares", attend_into(open, result))) << slip;
    EXPECT_TRUE(succeeds(attend_into(open, result))) << slip;
    EXPECT_TRUE(result == expected) << slip;
  }
}

#ifndef _WIN32
TEST(CThreads, TheChildOfAForkMayFreeThePool) {
  OwnedThreads threads;
  ASSERT_TRUE(succeeds(kvattn_threads_new(4, &threads.handle)));
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(10);
    kvattn_threads_free(threads);
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}
#endif

TEST_F(CRefusals, AStepThatHasEnded) {
  ASSERT_TRUE(succeeds(kvattn_step_attend(step, 0, &in, &in, &in, &out, nullptr, nullptr)));
  ASSERT_TRUE(succeeds(kvattn_step_commit(step)));
  EXPECT_TRUE(is_refused("has ended", kvattn_step_commit(step)));
  EXPECT_TRUE(is_refused("has ended", kvattn_step_attend(step, 0, &in, &in, &in, &out, {}, {})));
}

}  // namespace
}  // namespace kvattn::tests::c_interface
