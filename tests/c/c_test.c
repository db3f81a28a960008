// The C interface from C99, against attention in doubles. Its argument is the folder tests/prompt.
// It needs little of the C library, so that it also builds without MSVC's headers.
#include <kvattn/kvattn.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { heads = 2, query_heads = 4, dim = 32, most = 300, page_size = 16, pool_pages = 24 };

static int checks = 0;
static int32_t ids[most];
static float k[most][heads][dim], v[most][heads][dim], q[most][query_heads][dim];
static float out[most][query_heads][dim];

static void check_that(int holds, int line, const char* what) {
  ++checks;
  if (holds) return;
  printf("line %d failed: %s\n", line, what);
  exit(1);
}

static void check_status(kvattn_status* status, int line, int32_t code, const char* words) {
  const char* const message = kvattn_status_message(status);
  check_that(kvattn_status_code(status) == code && strstr(message, words) != NULL, line, message);
  kvattn_status_free(status);
}

#define CHECK(condition) check_that(condition, __LINE__, #condition)
#define SUCCEEDS(call) check_status(call, __LINE__, KVATTN_OK, "")
#define FAILS(code, words, call) check_status(call, __LINE__, code, words)
#define REFUSED(words, call) FAILS(KVATTN_ARGUMENT_ERROR, words, call)

static float next_random(void) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  return (float)(state >> 8) / (1 << 23) - 1;
}

static void fill_inputs(void) {
  for (int t = 0; t < most; ++t) {
    ids[t] = t;
    for (int h = 0; h < query_heads; ++h) {
      for (int d = 0; d < dim; ++d) {
        k[t][h % heads][d] = 2 * next_random();
        v[t][h % heads][d] = next_random();
        q[t][h][d] = 2 * next_random();
      }
    }
  }
}

/// The greatest error in one head of `out[t]`, whose query sees the keys from `first_key` to t.
static double error_in_head(int t, int h, int first_key) {
  const int own = h / (query_heads / heads);
  double sums[dim] = {0};
  double total = 0;
  for (int key = first_key; key <= t; ++key) {
    double score = 0;
    for (int d = 0; d < dim; ++d) score += (double)q[t][h][d] * k[key][own][d];
    const double weight = exp(score / sqrt(dim));
    total += weight;
    for (int d = 0; d < dim; ++d) sums[d] += weight * v[key][own][d];
  }
  double greatest = 0;
  for (int d = 0; d < dim; ++d) {
    const double error = fabs(out[t][h][d] - sums[d] / total);
    if (!(error <= greatest)) greatest = isnan(error) ? 1 : error;
  }
  return greatest;
}

static int outputs_are_right(int first, int count, int window, double tolerance) {
  for (int t = first; t < first + count; ++t) {
    for (int h = 0; h < query_heads; ++h) {
      if (error_in_head(t, h, t < window ? 0 : t + 1 - window) > tolerance) return 0;
    }
  }
  memset(out, 0, sizeof out);
  return 1;
}

/// Some tokens of the arrays above.
typedef struct Tokens {
  kvattn_request request;
  kvattn_tensor keys, values, queries, outputs;
} Tokens;

static Tokens tokens_of(int64_t sequence, int first, int count) {
  Tokens all;
  const kvattn_request request = {
      .struct_size = sizeof request, .sequence = sequence, .queries = count};
  all.request = request;
  all.keys = kvattn_rows(k[first], KVATTN_F32, count, heads, dim);
  all.values = kvattn_rows(v[first], KVATTN_F32, count, heads, dim);
  all.queries = kvattn_rows(q[first], KVATTN_F32, count, query_heads, dim);
  all.outputs = kvattn_rows(out[first], KVATTN_F32, count, query_heads, dim);
  return all;
}

static kvattn_status* attend(kvattn_step* step, int layer, const Tokens* own,
                             kvattn_threads* threads) {
  return kvattn_step_attend(step, layer, &own->keys, &own->values, &own->queries, &own->outputs,
                            NULL, threads);
}

static const kvattn_layer model[] = {
    {.struct_size = sizeof *model, .format = "u8", .heads = heads, .key_dim = dim},
    {.struct_size = sizeof *model, .heads = heads, .key_dim = dim, .window = 100},
    {.struct_size = sizeof *model, .kind = KVATTN_LAYER_READER, .owner = 0}};

static kvattn_cache* new_cache(const kvattn_layer* layers, int count, int64_t bytes) {
  const kvattn_budget budget = {.struct_size = sizeof budget, .bytes = bytes};
  kvattn_cache* cache = NULL;
  SUCCEEDS(kvattn_cache_new(layers, count, &budget, &cache));
  return cache;
}

static int64_t create(kvattn_cache* cache, int64_t sequence, int count, int64_t scope) {
  const kvattn_prompt prompt = {
      .struct_size = sizeof prompt, .ids = ids, .id_count = count, .scope = scope};
  int64_t reused = -1;
  SUCCEEDS(kvattn_sequence_create(cache, sequence, &prompt, &reused));
  return reused;
}

static int64_t length_of(const kvattn_cache* cache, int64_t sequence) {
  int64_t length = -1;
  SUCCEEDS(kvattn_sequence_length(cache, sequence, &length));
  return length;
}

/// Takes so many more tokens through the whole `model`.
static void forward(kvattn_cache* cache, int64_t sequence, int count, kvattn_threads* threads) {
  const int first = (int)length_of(cache, sequence);
  const Tokens own = tokens_of(sequence, first, count);
  kvattn_step* step = NULL;
  SUCCEEDS(kvattn_step_begin(cache, &own.request, 1, ids + first, count, &step));
  SUCCEEDS(attend(step, 0, &own, threads));
  CHECK(outputs_are_right(first, count, most, 0.02));
  SUCCEEDS(attend(step, 1, &own, threads));
  CHECK(outputs_are_right(first, count, 100, 0.002));
  SUCCEEDS(kvattn_step_attend(step, 2, NULL, NULL, &own.queries, &own.outputs, NULL, threads));
  CHECK(outputs_are_right(first, count, most, 0.02));
  SUCCEEDS(kvattn_step_commit(step));
  kvattn_step_free(step);
}

static void run_backwards(void* calls, int32_t shares, kvattn_task task, void* work) {
  ++*(int*)calls;
  while (shares > 0) task(work, --shares);
}

static void test_steps_and_prefixes(void) {
  int calls = 0;
  kvattn_threads* pool = NULL;
  kvattn_threads* engine = NULL;
  SUCCEEDS(kvattn_threads_new(3, &pool));
  SUCCEEDS(kvattn_threads_wrap(3, run_backwards, &calls, &engine));
  kvattn_cache* const cache = new_cache(model, 3, 8 << 20);

  CHECK(create(cache, 7, 250, 0) == 0);
  forward(cache, 7, 250, pool);
  forward(cache, 7, 1, NULL);
  SUCCEEDS(kvattn_sequence_fork(cache, 7, 8));
  SUCCEEDS(kvattn_sequence_truncate(cache, 8, 240));
  forward(cache, 8, 5, pool);
  SUCCEEDS(kvattn_sequence_release(cache, 8));
  SUCCEEDS(kvattn_sequence_release(cache, 7));
  CHECK(create(cache, 1, 260, 0) == 251);
  forward(cache, 1, 9, engine);
  CHECK(create(cache, 2, 260, /*scope=*/5) == 0);
  forward(cache, 2, 260, engine);
  CHECK(calls > 0);

  int64_t used = 0;
  int64_t live = 0;
  SUCCEEDS(kvattn_sequence_release(cache, 1));
  SUCCEEDS(kvattn_cache_bytes(cache, &used, &live));
  CHECK(live > 0 && used > live);
  SUCCEEDS(kvattn_cache_drop_prefixes(cache));
  CHECK(create(cache, 1, 260, 0) == 0);
  kvattn_cache_free(cache);
  kvattn_threads_free(engine);
  kvattn_threads_free(pool);
}

static void test_failed_steps(void) {
  int64_t bytes = 0;
  SUCCEEDS(kvattn_cache_bytes_for(model, 3, 64, 64, &bytes));
  kvattn_cache* const cache = new_cache(model, 3, bytes);
  create(cache, 0, 0, 0);
  forward(cache, 0, 60, NULL);

  static int32_t many[100000];
  Tokens own = tokens_of(0, 60, 100000);
  kvattn_step* step = (kvattn_step*)cache;
  FAILS(KVATTN_CAPACITY_ERROR, "step",
        kvattn_step_begin(cache, &own.request, 1, many, 100000, &step));
  CHECK(step == NULL);

  own = tokens_of(0, 60, 2);
  SUCCEEDS(kvattn_step_begin(cache, &own.request, 1, ids + 60, 2, &step));
  own.keys.dim = 16;
  REFUSED("keys are 2 x 2 x 16", attend(step, 0, &own, NULL));
  own.keys.dim = dim;
  SUCCEEDS(attend(step, 0, &own, NULL));
  REFUSED("layer 1", kvattn_step_commit(step));
  kvattn_step_free(step);
  CHECK(length_of(cache, 0) == 60);
  forward(cache, 0, 2, NULL);

  // A step keeps its cache alive.
  own = tokens_of(0, 62, 1);
  SUCCEEDS(kvattn_step_begin(cache, &own.request, 1, ids + 62, 1, &step));
  kvattn_cache_free(cache);
  SUCCEEDS(attend(step, 1, &own, NULL));
  CHECK(outputs_are_right(62, 1, most, 0.002));
  kvattn_step_free(step);
}

static void test_files(void) {
  kvattn_file file = {
      .struct_size = sizeof file, .path = "c_test.kv", .model = "one", .fingerprint = 9};
  kvattn_cache* cache = new_cache(model, 3, 8 << 20);
  create(cache, 0, 200, 0);
  forward(cache, 0, 200, NULL);
  SUCCEEDS(kvattn_sequence_save(cache, 0, &file));
  kvattn_cache_free(cache);

  cache = new_cache(model, 3, 8 << 20);
  file.fingerprint = 8;
  FAILS(KVATTN_FILE_ERROR, "c_test.kv", kvattn_sequence_load(cache, 4, &file));
  file.fingerprint = 9;
  SUCCEEDS(kvattn_sequence_load(cache, 4, &file));
  SUCCEEDS(kvattn_sequence_release(cache, 4));
  CHECK(create(cache, 0, 210, 0) == 200);
  forward(cache, 0, 10, NULL);
  CHECK(remove(file.path) == 0);
  FAILS(KVATTN_FILE_ERROR, "c_test.kv", kvattn_sequence_load(cache, 0, &file));
  CHECK(length_of(cache, 0) == 210);
  kvattn_cache_free(cache);
}

/// The sample has 20 tokens with a mark, and two states.
static void test_stored_sample(const char* folder) {
  static const char name[] = "/version4.kv";
  static char path[4096];
  CHECK(strlen(folder) + sizeof name <= sizeof path);
  memcpy(path, folder, strlen(folder) + 1);
  memcpy(path + strlen(folder), name, sizeof name);
  const kvattn_file file = {.struct_size = sizeof file, .path = path, .model = "sample"};
  const kvattn_layer layers[] = {
      {.struct_size = sizeof *layers, .kind = KVATTN_LAYER_STATE, .state_bytes = 5},
      {.struct_size = sizeof *layers, .heads = 1, .key_dim = 32},
      {.struct_size = sizeof *layers, .kind = KVATTN_LAYER_STATE, .state_bytes = 70}};
  kvattn_cache* const cache = new_cache(layers, 3, 8 << 20);
  SUCCEEDS(kvattn_sequence_load(cache, 0, &file));

  const kvattn_mark mark = {
      .struct_size = sizeof mark, .first = 3, .end = 9, .key = 0x1122334455667788};
  const kvattn_prompt prompt = {
      .struct_size = sizeof prompt, .ids = ids, .id_count = 21, .marks = &mark, .mark_count = 1};
  int64_t reused = 0;
  SUCCEEDS(kvattn_sequence_create(cache, 1, &prompt, &reused));
  CHECK(reused == 20);
  CHECK(create(cache, 2, 21, 0) == 0);
  kvattn_cache_free(cache);
}

/// Writes and attends for sequence 1 of the view: a prompt, and then a token.
static void check_view(kvattn_view* view, const int32_t* pages, int stride, double tolerance) {
  int64_t lengths[] = {0, 0};
  const kvattn_tables tables = {.struct_size = sizeof tables,
                                .sequences = 2,
                                .lengths = lengths,
                                .pages = pages,
                                .stride = stride};
  for (int count = 90; lengths[1] <= 90; count = 1) {
    const int first = (int)lengths[1];
    const Tokens own = tokens_of(1, first, count);
    lengths[1] += count;
    SUCCEEDS(kvattn_write(view, &tables, &own.request, 1, &own.keys, &own.values, NULL));
    SUCCEEDS(kvattn_attend(view, &tables, &own.request, 1, &own.queries, &own.outputs, NULL, NULL));
    CHECK(outputs_are_right(first, count, most, tolerance));
  }
  const Tokens own = tokens_of(1, 0, 1);
  lengths[1] = 1000;
  REFUSED("length", kvattn_write(view, &tables, &own.request, 1, &own.keys, &own.values, NULL));
  kvattn_view_free(view);
}

static void test_own_memory(void) {
  // As [sequence][head][token][dim], in f16.
  static uint16_t key_array[2][heads][100][dim];
  static uint16_t value_array[2][heads][100][dim];
  kvattn_tensor keys = kvattn_rows(key_array, KVATTN_F16, 100, heads, dim);
  keys.token_stride = dim;
  keys.head_stride = 100 * dim;
  keys.items = 2;
  kvattn_tensor values = keys;
  values.data = value_array;
  kvattn_view* view = NULL;
  SUCCEEDS(kvattn_view_arrays(&keys, &values, &view));
  check_view(view, NULL, 0, 0.002);
  CHECK(key_array[1][heads - 1][90][0] != 0 && key_array[0][heads - 1][90][0] == 0);

  kvattn_pages pages = {.struct_size = sizeof pages,
                        .format = "u8",
                        .heads = heads,
                        .key_dim = dim,
                        .page_size = page_size,
                        .count = pool_pages};
  SUCCEEDS(kvattn_page_bytes(&pages, &pages.keys_bytes, &pages.values_bytes));
  pages.keys_bytes *= pool_pages;
  pages.values_bytes *= pool_pages;
  char* const memory = malloc((size_t)(pages.keys_bytes + pages.values_bytes) + 128);
  CHECK(memory != NULL);
  char* const aligned = memory + KVATTN_PAGE_ALIGNMENT - (uintptr_t)memory % KVATTN_PAGE_ALIGNMENT;
  pages.keys = aligned;
  pages.values = aligned + pages.keys_bytes + 1;
  REFUSED("aligned", kvattn_view_pages(&pages, &view));
  pages.values = aligned + pages.keys_bytes;
  SUCCEEDS(kvattn_view_pages(&pages, &view));
  const int32_t table[2][6] = {{-1, -1, -1, -1, -1, -1}, {23, 4, 0, 17, 9, 5}};
  check_view(view, (const int32_t*)table, 6, 0.02);
  free(memory);
}

/// A program of a later release, whose layers have one more field.
static void test_later_structs(void) {
  struct {
    kvattn_layer known;
    int64_t added;
  } layers[3];
  memset(layers, 0, sizeof layers);
  for (int i = 0; i < 3; ++i) {
    layers[i].known = model[i];
    layers[i].known.struct_size = sizeof *layers;
  }
  kvattn_cache* const cache = new_cache(&layers[0].known, 3, 8 << 20);
  create(cache, 0, 0, 0);
  forward(cache, 0, 120, NULL);
  kvattn_cache_free(cache);

  int64_t bytes = 0;
  layers[2].added = 1;
  REFUSED("use a newer library", kvattn_cache_bytes_for(&layers[0].known, 3, 1, 1, &bytes));
  layers[0].known.struct_size = 0;
  REFUSED("struct_size of layers is 0", kvattn_cache_bytes_for(&layers[0].known, 3, 1, 1, &bytes));
}

int main(int argc, char** argv) {
  const char* isa = NULL;
  CHECK(argc == 2);
  SUCCEEDS(kvattn_isa(&isa));
  fill_inputs();
  test_steps_and_prefixes();
  test_failed_steps();
  test_files();
  test_stored_sample(argv[1]);
  test_own_memory();
  test_later_structs();
  printf("kvattn %s on %s: all %d checks passed\n", kvattn_version(), isa, checks);
  return 0;
}
