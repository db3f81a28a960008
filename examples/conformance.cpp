// Runs kvattn's test suite on an engine's own cache type, shapes and executor, under its own flags.
#include <kvattn/testing/conformance.hpp>

namespace {

using Cache = kvattn::DenseCache<kvattn::Store<kvattn::U8<32>>, kvattn::Store<kvattn::U4<32>>>;

[[maybe_unused]] const bool registered = kvattn::testing::register_conformance<Cache>(
    "MyEngine", {{.shape = {.heads = 2, .key_dim = 64}, .query_heads = 14}}, kvattn::OpenMP{2});

}  // namespace
