// A model of two layers takes a prompt and decodes, through the C interface.
#include <kvattn/kvattn.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { layer_count = 2, heads = 2, query_heads = 8, dim = 64, prompt_length = 200, answer = 16 };

static int32_t ids[prompt_length + answer];
static float k[prompt_length * heads * dim], v[prompt_length * heads * dim];
static float q[prompt_length * query_heads * dim], out[prompt_length * query_heads * dim];

static void check(kvattn_status* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", kvattn_status_message(status));
  kvattn_status_free(status);
  exit(1);
}

/// Runs the model on `count` ids from position `first` on.
static void forward(kvattn_cache* cache, kvattn_threads* threads, int64_t first, int64_t count) {
  const kvattn_request request = {.struct_size = sizeof request, .sequence = 0, .queries = count};
  kvattn_step* step = NULL;
  check(kvattn_step_begin(cache, &request, 1, ids + first, count, &step));
  for (int layer = 0; layer < layer_count; ++layer) {
    // A real engine computes this layer's k, v and q here.
    const kvattn_tensor keys = kvattn_rows(k, KVATTN_F32, count, heads, dim);
    const kvattn_tensor values = kvattn_rows(v, KVATTN_F32, count, heads, dim);
    const kvattn_tensor queries = kvattn_rows(q, KVATTN_F32, count, query_heads, dim);
    const kvattn_tensor outputs = kvattn_rows(out, KVATTN_F32, count, query_heads, dim);
    check(kvattn_step_attend(step, layer, &keys, &values, &queries, &outputs, NULL, threads));
  }
  check(kvattn_step_commit(step));
  kvattn_step_free(step);
}

int main(void) {
  for (int i = 0; i < prompt_length + answer; ++i) ids[i] = i;
  for (int i = 0; i < prompt_length * heads * dim; ++i) v[i] = 1;

  const kvattn_layer full = {
      .struct_size = sizeof full, .format = "u8", .heads = heads, .key_dim = dim};
  const kvattn_layer layers[layer_count] = {full, full};
  const kvattn_budget budget = {.struct_size = sizeof budget, .bytes = 64 << 20};
  kvattn_cache* cache = NULL;
  kvattn_threads* threads = NULL;
  const char* isa = NULL;
  check(kvattn_cache_new(layers, layer_count, &budget, &cache));
  check(kvattn_threads_new(2, &threads));
  check(kvattn_isa(&isa));

  // The second request starts from what the first has left.
  for (int request = 0; request < 2; ++request) {
    const kvattn_prompt prompt = {
        .struct_size = sizeof prompt, .ids = ids, .id_count = prompt_length};
    int64_t reused = 0;
    check(kvattn_sequence_create(cache, 0, &prompt, &reused));
    forward(cache, threads, reused, prompt_length - reused);
    for (int i = 0; i < answer; ++i) forward(cache, threads, prompt_length + i, 1);
    check(kvattn_sequence_release(cache, 0));
    printf("%s kernels, %" PRId64 " tokens reused, first output %.3f\n", isa, reused, out[0]);
  }
  kvattn_threads_free(threads);
  kvattn_cache_free(cache);
  return 0;
}
