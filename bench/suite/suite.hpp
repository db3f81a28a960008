// The parts of the benchmark suite. Each registers its benchmarks.
#pragma once

namespace kvattn::bench {

void register_decode_benchmarks(int threads);
void register_compact_benchmarks(int threads);
void register_feature_benchmarks(int threads);
void register_sparse_benchmarks(int threads);
void register_indexer_benchmarks(int threads);
void register_editing_benchmarks(int threads);
void register_model_benchmarks(int threads);
void register_prefetch_benchmarks(int threads);
void register_sampling_benchmarks(int threads);
void register_dispatch_benchmarks(int threads);
void register_ggml_benchmarks(int threads);
void register_plain_benchmarks();
void register_prompt_benchmarks();
void register_cost_benchmarks();
void register_c_benchmarks();

}  // namespace kvattn::bench
