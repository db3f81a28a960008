// kvattn's C interface, for C99 and for any language that can call C. Link libkvattn. docs/c.md is
// the manual.
//
// - A function that can fail returns null, or a status that you must free. After a failure, nothing
//   has changed, and a handle that it was to give is null.
// - A struct starts with `struct_size`: set that to its sizeof. Every other field that you leave at
//   zero gets its default. So later releases can add fields, and old programs still run.
// - A pointer must not be null, unless it is said to be optional or its count is 0. A call keeps no
//   pointer, unless that is said.
#ifndef KVATTN_KVATTN_H
#define KVATTN_KVATTN_H

// NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors

typedef struct kvattn_status kvattn_status;

enum {
  KVATTN_OK = 0,
  KVATTN_ARGUMENT_ERROR = 1,  // the caller's mistake
  KVATTN_CAPACITY_ERROR = 2,  // there is no room, in the cache or in memory
  KVATTN_FILE_ERROR = 3,      // a prompt file cannot be written or read, or does not fit
  KVATTN_OTHER_ERROR = 4
};

/// All three take null, which stands for success. The message lives as long as the status.
int32_t kvattn_status_code(const kvattn_status* status);
const char* kvattn_status_message(const kvattn_status* status);
void kvattn_status_free(kvattn_status* status);

// ---- The library

/// Such as "0.3.0".
const char* kvattn_version(void);

/// Gives the name of the instruction set whose kernels run on this CPU, such as "avx2".
kvattn_status* kvattn_isa(const char** name);

// ---- Threads. They are optional in every call: with null, the calling thread does all the work.

typedef struct kvattn_threads kvattn_threads;

/// Starts a pool in which `count` threads work, the caller's included: from 1 to 1,024. While one
/// call has the pool, any other works alone. So do calls in the child of a fork.
kvattn_status* kvattn_threads_new(int32_t count, kvattn_threads** threads);

/// A task never fails, and never waits for another.
typedef void (*kvattn_task)(void* work, int32_t share);

/// Must call `task(work, i)` once for each i below `shares`, on any threads and in any order, and
/// return when all those calls have. If it returns without making them all, the call fails.
/// It must not throw or longjmp: libkvattn has its own C++ runtime, and the program may abort.
typedef void (*kvattn_run)(void* context, int32_t shares, kvattn_task task, void* work);

/// Uses `count` of the engine's own threads. It keeps `context`, which is optional, for `run`.
kvattn_status* kvattn_threads_wrap(int32_t count, kvattn_run run, void* context,
                                   kvattn_threads** threads);

/// Like every function that frees, it takes null.
void kvattn_threads_free(kvattn_threads* threads);

// ---- The arguments of attention

/// The types of elements. Only a bias can be of bools, which take a byte each.
enum { KVATTN_F32 = 1, KVATTN_F16 = 2, KVATTN_BF16 = 3, KVATTN_BOOL = 4 };

/// Your own memory, as [items][tokens][heads][dim]. Attention takes the items' tokens one after
/// another. Strides count elements, and may be negative, except in a view's arrays.
///
/// A stride of 0 does not broadcast. It stands for 1 in the dim, `dim * dim_stride` in the heads,
/// and `heads * head_stride` in the tokens. Items are then as far apart as one is large.
typedef struct kvattn_tensor {
  uint32_t struct_size;
  int32_t type;
  const void* data;  // outputs, and the arrays that kvattn_write fills, are written all the same
  int64_t tokens;
  int64_t heads;
  int64_t dim;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;
  int64_t items;  // 0 stands for 1
  int64_t item_stride;
} kvattn_tensor;

/// A packed tensor of one item.
static inline kvattn_tensor kvattn_rows(const void* data, int32_t type, int64_t tokens,
                                        int64_t heads, int64_t dim) {
  const kvattn_tensor rows = {sizeof rows, type, data, tokens, heads, dim, 0, 0, 0, 0, 0};
  return rows;
}

/// One sequence's part of a batch. It takes the next `queries` tokens of each tensor, and those are
/// the sequence's last.
typedef struct kvattn_request {
  uint32_t struct_size;
  uint32_t reserved;  // must be 0
  int64_t sequence;
  int64_t queries;
  int64_t first_key;  // no query sees an earlier key
  /// Optional: it is added to the scores, as [queries][heads][keys], where an extent of 1
  /// broadcasts. Minus infinity and false hide a key. It starts at the key `bias_first_key`.
  const kvattn_tensor* bias;
  int64_t bias_first_key;
  /// Optional, for a tree of drafts: each query's parent among the earlier queries, or -1.
  const int64_t* parents;
} kvattn_request;

/// Exact multiplies in float32 only. Relaxed rounds more than fast, for speed.
enum { KVATTN_FAST = 0, KVATTN_EXACT = 1, KVATTN_RELAXED = 2 };

/// They are optional in every call.
typedef struct kvattn_options {
  uint32_t struct_size;
  int32_t non_causal;  // 1 lets a query see later keys
  int32_t arithmetic;
  float scale;         // by default 1 / sqrt(key_dim)
  float softcap;       // a score becomes softcap * tanh(score / softcap)
  float sample_below;  // blocks of values with less than this share of the weight may be sampled
  int64_t window;      // the keys that a query sees, its own included; by default the layer's
  int64_t keep_first;  // the first keys, which stay visible outside the window; likewise
  const float* alibi_slopes;  // optional: one for each query head
  const float* sinks;         // optional: a score without a value, for each query head
  float* lse;                 // optional: gets each log-sum-exp, as [token][query head]
} kvattn_options;

// ---- A whole model's cache. Only calls that take it as const may run on several threads at once.

typedef struct kvattn_cache kvattn_cache;

enum {
  KVATTN_LAYER_KEYS = 0,    // stores keys and values
  KVATTN_LAYER_READER = 1,  // attends to those of the earlier layer `owner`
  KVATTN_LAYER_STATE = 2    // has a recurrent state of `state_bytes` for each sequence
};

/// The fields that its kind does not use must be 0. For MLA, `format` must have
/// "values_shared_with_keys=true": the values are then the keys' first `value_dim` dims.
typedef struct kvattn_layer {
  uint32_t struct_size;
  int32_t kind;
  const char* format;  // configuration text, such as "u8" or "compact4"; by default f16
  int64_t heads;       // KV heads
  int64_t key_dim;
  int64_t value_dim;   // by default key_dim
  int64_t window;      // how many of its last tokens a sequence needs; by default all
  int64_t keep_first;  // the first tokens, which a window never frees
  int64_t slack;       // how many tokens can be cut in spite of a window, if more than 64
  int64_t owner;
  int64_t state_bytes;
} kvattn_layer;

typedef struct kvattn_budget {
  uint32_t struct_size;
  int32_t no_huge_pages;
  int64_t bytes;             // for all that the cache will ever hold
  int64_t checkpoint_every;  // in tokens; by default 1,024
} kvattn_budget;

kvattn_status* kvattn_cache_new(const kvattn_layer* layers, int64_t layer_count,
                                const kvattn_budget* budget, kvattn_cache** cache);

/// Its memory goes once its steps are freed too.
void kvattn_cache_free(kvattn_cache* cache);

/// Gives a budget in which one sequence can reach so many `tokens`, in steps of up to `step`.
kvattn_status* kvattn_cache_bytes_for(const kvattn_layer* layers, int64_t layer_count,
                                      int64_t tokens, int64_t step, int64_t* bytes);

/// Gives all that it holds, and the part that is never evicted: that of live sequences and steps.
kvattn_status* kvattn_cache_bytes(const kvattn_cache* cache, int64_t* used, int64_t* live);

/// Forgets the prefixes of all released sequences, and gives free memory back to the system.
kvattn_status* kvattn_cache_drop_prefixes(kvattn_cache* cache);

// ---- Its sequences, which you name with any numbers

/// Tokens whose keys depend on more than their ids, as an image's do.
typedef struct kvattn_mark {
  uint32_t struct_size;
  uint32_t reserved;  // must be 0
  int64_t first;
  int64_t end;
  uint64_t key;  // a hash of what else they depend on; with 0, nothing from them on is reused
} kvattn_mark;

typedef struct kvattn_prompt {
  uint32_t struct_size;
  uint32_t reserved;  // must be 0
  const int32_t* ids;
  int64_t id_count;
  int64_t scope;             // only sequences of one scope share prefixes
  const kvattn_mark* marks;  // in rising order
  int64_t mark_count;
} kvattn_prompt;

/// Starts a sequence with the longest prefix of the prompt that the cache has, and gives that
/// prefix's length. It always leaves the last id for you to compute.
kvattn_status* kvattn_sequence_create(kvattn_cache* cache, int64_t sequence,
                                      const kvattn_prompt* prompt, int64_t* reused);

/// Starts `to` as a copy of `from`. They share their memory until one of them writes.
kvattn_status* kvattn_sequence_fork(kvattn_cache* cache, int64_t from, int64_t to);

/// Keeps only the first `length` tokens.
kvattn_status* kvattn_sequence_truncate(kvattn_cache* cache, int64_t sequence, int64_t length);

/// Ends a sequence. Its tokens stay for later prompts, until the room is needed.
kvattn_status* kvattn_sequence_release(kvattn_cache* cache, int64_t sequence);

/// It does not count the tokens of an open step.
kvattn_status* kvattn_sequence_length(const kvattn_cache* cache, int64_t sequence, int64_t* length);

/// Gives how many of the next ids to take in one step, so that the recurrent states can be saved
/// where a checkpoint is due. Without recurrent layers, that is all of them.
kvattn_status* kvattn_sequence_step_size(const kvattn_cache* cache, int64_t sequence,
                                         const int32_t* ids, int64_t id_count, int64_t* size);

/// A load refuses a file that was saved with another `model` or `fingerprint`, if you give those.
typedef struct kvattn_file {
  uint32_t struct_size;
  uint32_t reserved;  // must be 0
  const char* path;   // in UTF-8 on Windows
  const char* model;
  uint64_t fingerprint;  // a hash of the weights
} kvattn_file;

kvattn_status* kvattn_sequence_save(const kvattn_cache* cache, int64_t sequence,
                                    const kvattn_file* file);

/// Starts a sequence in scope 0, or replaces a live one and keeps its scope. Later prompts reuse
/// its tokens like any others: create a sequence from the prompt to learn how many match.
kvattn_status* kvattn_sequence_load(kvattn_cache* cache, int64_t sequence, const kvattn_file* file);

// ---- Its steps. A call on a step counts as one that changes the cache.

typedef struct kvattn_step kvattn_step;

/// Takes room in all layers for the requests' new tokens, whose ids follow one another. Without
/// that room it fails with KVATTN_CAPACITY_ERROR. The step keeps the `data` of each bias.
kvattn_status* kvattn_step_begin(kvattn_cache* cache, const kvattn_request* requests,
                                 int64_t request_count, const int32_t* ids, int64_t id_count,
                                 kvattn_step** step);

/// Stores a layer's new keys and values, and attends. Queries are [tokens][query heads][key_dim],
/// and outputs the same with value_dim; the outputs must overlap no input. Pass null for the values
/// in MLA, and for both keys and values in a reader. After a failure, the layer can be tried again.
kvattn_status* kvattn_step_attend(kvattn_step* step, int64_t layer, const kvattn_tensor* keys,
                                  const kvattn_tensor* values, const kvattn_tensor* queries,
                                  const kvattn_tensor* outputs, const kvattn_options* options,
                                  kvattn_threads* threads);

/// Gives a recurrent layer's state, to update in place until the step ends. It starts as a copy of
/// the sequence's, or as zeros, and is aligned to 64 bytes.
kvattn_status* kvattn_step_state(kvattn_step* step, int64_t layer, int64_t sequence, void** state);

/// Once all layers have run, drops the drafts that were rejected: of the sequence's tokens from
/// position `first` on, only those at the rising `positions` stay.
kvattn_status* kvattn_step_keep(kvattn_step* step, int64_t sequence, int64_t first,
                                const int64_t* positions, int64_t position_count);

/// Ends the step, and adds its tokens to the sequences. It is refused until all layers have run.
kvattn_status* kvattn_step_commit(kvattn_step* step);

/// Every step must be freed. One that was not committed leaves its sequences as they were.
void kvattn_step_free(kvattn_step* step);

// ---- One layer in the engine's own memory. A view keeps the address of that memory, and never
// changes, so threads may share it.

typedef struct kvattn_view kvattn_view;

/// Views arrays of floats in any order of axes. An item is a sequence or, with block tables, a
/// page. For MLA, `values` is a copy of `keys` with its own `dim`: the keys' first so many dims.
kvattn_status* kvattn_view_arrays(const kvattn_tensor* keys, const kvattn_tensor* values,
                                  kvattn_view** view);

enum { KVATTN_PAGE_ALIGNMENT = 64 };

/// Pages that you allocate and kvattn lays out, in any format that keeps no tokens in f16.
typedef struct kvattn_pages {
  uint32_t struct_size;
  uint32_t reserved;   // must be 0
  const char* format;  // this and the next three are as in kvattn_layer
  int64_t heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t page_size;  // in tokens; by default 64
  // kvattn_page_bytes does not read the rest.
  int64_t count;
  void* keys;  // aligned to KVATTN_PAGE_ALIGNMENT; it need not be initialized
  int64_t keys_bytes;
  void* values;  // likewise; MLA has none
  int64_t values_bytes;
  int64_t stride;  // the bytes from one page to the next, in both; by default they are adjacent
} kvattn_pages;

/// Gives the bytes of one page.
kvattn_status* kvattn_page_bytes(const kvattn_pages* pages, int64_t* keys, int64_t* values);

kvattn_status* kvattn_view_pages(const kvattn_pages* pages, kvattn_view** view);

void kvattn_view_free(kvattn_view* view);

/// A view's sequences, which are numbered from 0. Their lengths count the new tokens already.
typedef struct kvattn_tables {
  uint32_t struct_size;
  uint32_t reserved;  // must be 0
  int64_t sequences;
  const int64_t* lengths;
  /// Block tables, as [sequences][stride] numbers of pages. They are optional for arrays. An entry
  /// that no request reaches may hold anything.
  const int32_t* pages;
  int64_t stride;
} kvattn_tables;

/// Stores each request's keys and values as its sequence's last tokens. For MLA, `values` is null.
kvattn_status* kvattn_write(const kvattn_view* view, const kvattn_tables* tables,
                            const kvattn_request* requests, int64_t request_count,
                            const kvattn_tensor* keys, const kvattn_tensor* values,
                            kvattn_threads* threads);

kvattn_status* kvattn_attend(const kvattn_view* view, const kvattn_tables* tables,
                             const kvattn_request* requests, int64_t request_count,
                             const kvattn_tensor* queries, const kvattn_tensor* outputs,
                             const kvattn_options* options, kvattn_threads* threads);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*,readability-identifier-naming)

#endif
