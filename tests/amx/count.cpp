// Counts the instructions for each tile product in the `prefill` workload, by running a step at a
// time. It takes the job of one KV head's 144 queries from token 1,152 on, which has 576 rows.
//
// By default it counts all that the job does for its tenth tile: packing, both products and the
// softmax. With --job it counts the whole job, with its queries, diagonal and outputs. That takes
// minutes in a virtual machine.
#include <kvattn/attention/attend.hpp>
#include <kvattn/testing/inputs.hpp>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "common/stores.hpp"
#include "decode.hpp"
#include "emulator.hpp"
#include "watched_packing.hpp"

namespace kvattn::tests::amx {
namespace {

/// A `vector_move` only loads, broadcasts or stores, and so takes none of the two vector ports.
enum Kind { scalar, vector_move, vector_work, kinds };

std::int64_t steps[kinds];

/// The kernels are built for AVX-512, so each of their vector instructions has VEX or EVEX.
Kind kind_of(const std::uint8_t* code) {
  if (code[0] != 0xc5 && code[0] != 0xc4 && code[0] != 0x62) return scalar;
  const int map = code[0] == 0xc5 ? 1 : code[1] & 7;
  const int prefix_bytes = code[0] == 0x62 ? 4 : 0xc7 - code[0];
  const int opcode = code[prefix_bytes];
  if (code[0] == 0xc4 && map > 1 && opcode >= 0xf0) return scalar;  // BMI
  if (code[prefix_bytes + 1] >> 6 == 3) return vector_work;
  constexpr int moves[] = {0x110, 0x111, 0x128, 0x129, 0x16e, 0x16f, 0x17e, 0x17f, 0x1d6,
                           0x218, 0x219, 0x21a, 0x21b, 0x258, 0x259, 0x25a, 0x25b};
  return std::ranges::binary_search(moves, map << 8 | opcode) ? vector_move : vector_work;
}

/// Counts the instruction that is next. No trap follows those that are emulated.
void on_step(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = at_address<std::uint8_t>(registers[REG_RIP]);
  while (const auto instruction = Encoding::decode(code, registers)) code += instruction->length;
  ++steps[kind_of(code)];
}

/// It moves the stack pointer past the red zone first.
void flip_trap_flag() {
  asm volatile("lea -128(%%rsp), %%rsp; pushfq; xorq $256, (%%rsp); popfq; lea 128(%%rsp), %%rsp"
               :
               :
               : "cc", "memory");
}

void count_job(const char* name, bench::Format format, Arithmetic arithmetic, bool whole) {
  constexpr Shape shape{1, 128};
  constexpr Index count = 144;
  constexpr Index length = 1152 + count;
  detail::Random random(1);
  AnyDenseCache cache = bench::make_cache({format}, {format}, shape, {1, length});
  const detail::Tokens tokens = random.tokens(length, shape);
  cache.append(0, tokens.keys, tokens.values);
  const detail::Tensor queries = random.tensor(count, 4, 128);
  detail::Tensor outputs(count, 4, 128);

  Counts run;
  const auto start_or_stop = [&] {
    run = counts() - run;
    flip_trap_flag();
  };
  CacheView view = cache.view();
  Index tile = 0;
  const WatchedPacking<detail::Side::keys> watched(view, [&] {
    ++tile;
    if (!whole && (tile == 10 || tile == 11)) start_or_stop();
  });
  Plan plan;
  plan.prepare(view, {{0, count}}, queries, outputs,
               {.arithmetic = arithmetic, .accept_coded_past = true});
  std::ranges::fill(steps, 0);
  if (whole) start_or_stop();
  plan.work(0, 1);
  if (whole) start_or_stop();

  const auto each = [&](std::int64_t total) {
    return static_cast<double>(total) / static_cast<double>(run.bf16_products + run.int8_products);
  };
  std::printf("%-16s %7ld %7ld %12ld | %6.1f %6.1f %6.1f %6.2f\n", name, run.bf16_products,
              run.int8_products, steps[vector_work], each(steps[vector_work]),
              each(steps[vector_move]), each(steps[scalar]), each(run.loads + run.stores));
  std::fflush(stdout);
}

}  // namespace
}  // namespace kvattn::tests::amx

int main(int argc, char** argv) try {
  using namespace kvattn;
  using tests::amx::count_job;
  const bool whole = argc == 2 && std::string_view(argv[1]) == "--job";
  if (argc > 1 && !whole) {
    std::fputs("usage: kvattn-amx-count [--job]\n", stderr);
    return 2;
  }
  tests::amx::leave_code_unchanged();
  if (std::string_view(isa()) != "amx") {
    std::fprintf(stderr, "kvattn: the kernels are %s, and not amx\n", isa());
    return 1;
  }
  struct sigaction action {};
  action.sa_sigaction = tests::amx::on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);
  std::puts("                   tile products       vector | for each tile product: vector   tile");
  std::puts("                    bf16    int8   arithmetic | arith.  moves scalar  moves");
  count_job("BF16 fast", BF16::format, Arithmetic::fast, whole);
  count_job("U8<32> fast", U8<32>::format, Arithmetic::fast, whole);
  count_job("F16 relaxed", F16::format, Arithmetic::relaxed, whole);
  count_job("BF16 relaxed", BF16::format, Arithmetic::relaxed, whole);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
