// Preloaded after kvattn's library, this lets an older ggml make the nodes of sparse models. That
// ggml cannot compute an indexer: the node is a transpose under another name, which does nothing.
// The tests in programs/ have a release with the real ones.
#include <dlfcn.h>
#include <ggml-cpu.h>

#include <initializer_list>

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

// kvattn looks all functions up in the library that has this one.
ggml_backend_reg_t ggml_backend_cpu_reg() { return REAL(ggml_backend_cpu_reg)(); }

const char* ggml_op_name(ggml_op op) {
  return op == GGML_OP_TRANSPOSE ? "LIGHTNING_INDEXER" : REAL(ggml_op_name)(op);
}

extern "C" ggml_tensor* ggml_lightning_indexer(ggml_context* ctx, ggml_tensor* q, ggml_tensor* k,
                                               ggml_tensor* weights, ggml_tensor* mask) {
  ggml_tensor* const node = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, k->ne[2], q->ne[2], 1, q->ne[3]);
  node->op = GGML_OP_TRANSPOSE;
  for (int i = 0; ggml_tensor* const source : {q, k, weights, mask}) node->src[i++] = source;
  return node;
}

extern "C" void ggml_flash_attn_ext_set_n_kv_max(ggml_tensor* a, int32_t n_kv_max) {
  a->op_params[4] = n_kv_max;
}
