// What the manual's code takes from the reader's own program. A block may declare a name anew.
#pragma once

#include <kvattn/kvattn.hpp>
#include <kvattn/testing/conformance.hpp>

#include <iostream>
#include <vector>

using namespace kvattn;

using Keys = Store<U8<32>>;
using Values = Keys;

struct MyPool : Serial {};

extern PagedCache<Keys> cache, layer0, layer1;
extern Shape shape;
extern DenseSize size;
extern Index n, length;
extern int thread, threads;
extern float scale;
extern float *k, *v, *q, *qkv, *out, *index_k, *index_q;
extern Half *key_data, *value_data;
extern Rows keys, values, queries, outputs, out_a, out_b;
extern Options options;
extern std::vector<Request> batch;
extern std::vector<Index> lengths;
extern std::vector<float> lse_a, lse_b, head_weights;
extern std::vector<std::int32_t> table, ids, new_ids;
extern std::span<std::byte> key_span, value_span;

#ifdef KVATTN_HAS_GGML
#include <kvattn/interop/ggml.hpp>

extern ggml_tensor *q_cur, *k_cache, *v_cache, *mask, *result;
#endif
