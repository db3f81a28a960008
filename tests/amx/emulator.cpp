// Puts the emulated tiles in the place of the CPU's, and of Linux's answers about those.
#include <dlfcn.h>
#include <sys/syscall.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <mutex>
#include <string_view>

#include "shortcut.hpp"
#include "tiles.hpp"

namespace kvattn::tests::amx {
namespace {

// A signal's handler must not allocate, as the first use of another model may.
[[gnu::tls_model("initial-exec")]] constinit thread_local Tiles tiles;

constinit std::string_view fault;
constinit std::atomic<bool> is_permitted;
constinit std::atomic<bool> takes_shortcuts = true;
constinit Counts totals;

void count(std::int64_t& total) { __atomic_fetch_add(&total, 1, __ATOMIC_RELAXED); }

void run(const Instruction& instruction) {
  const Operation operation = instruction.operation;
  void* const config = at_address<void>(instruction.start + instruction.index);
  count(totals.instructions);
  if (operation == Operation::load_config) return tiles.configure(config);
  if (operation == Operation::store_config) return tiles.store_config(config);
  if (operation == Operation::release) return tiles.release();

  require(is_permitted, "the program has no permission");
  if (operation == Operation::zero) return tiles.zero(instruction.tile);
  if (operation == Operation::load || operation == Operation::store) {
    count(operation == Operation::load ? totals.loads : totals.stores);
    return tiles.move(instruction);
  }
  const bool is_bf16 = operation == Operation::bf16;
  count(is_bf16 ? totals.bf16_products : totals.int8_products);
  tiles.multiply(instruction);
  if (fault == (is_bf16 ? "bf16" : "int8")) tiles.spoil(instruction.tile);
}

void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  static constinit std::mutex mutex;  // no thread that has it runs a tile instruction
  static constinit Shortcuts shortcuts;
  static constinit std::int64_t signals = 0;
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* const code = at_address<std::uint8_t>(registers[REG_RIP]);
  const std::lock_guard lock(mutex);
  if (code[0] == Shortcuts::jump) return;  // another thread has just written that
  const auto instruction = Encoding::decode(code, registers);
  require(instruction.has_value(), "the instruction is illegal");
  run(*instruction);
  if (++signals > 1000 && takes_shortcuts && !instruction->is_relative) {
    const int earlier = errno;
    shortcuts.add(registers[REG_RIP], instruction->length);
    errno = earlier;
  }
  registers[REG_RIP] += instruction->length;
}

[[gnu::constructor]] void install() {
  if (const char* const setting = std::getenv("KVATTN_AMX_FAULT")) fault = setting;
  if (!fault.empty() && fault != "permission" && fault != "bf16" && fault != "int8") {
    std::fputs("kvattn: KVATTN_AMX_FAULT must be permission, bf16 or int8\n", stderr);
    std::abort();
  }
  struct sigaction action {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

long answer(long number, const long (&with)[6]) {
  constexpr long get_supported = 0x1021;
  constexpr long request_permission = 0x1023;
  constexpr long tile_config = 17;
  constexpr long tile_data = 18;
  if (number == SYS_arch_prctl && with[0] == request_permission && with[1] == tile_data) {
    count(totals.requests);
    is_permitted = fault != "permission";
    if (!is_permitted) errno = EPERM;
    return is_permitted ? 0 : -1;
  }
  if (number == SYS_arch_prctl && with[0] == get_supported) {
    constexpr std::uint64_t up_to_avx512 = 0xe7;
    *at_address<std::uint64_t>(with[1]) = up_to_avx512 | 1U << tile_config | 1U << tile_data;
    return 0;
  }
  // A guarded static would wait by this very function.
  static constinit std::atomic<void*> libc;
  if (libc == nullptr) libc = dlsym(RTLD_NEXT, "syscall");
  return reinterpret_cast<long (*)(long, ...)>(libc.load())(number, with[0], with[1], with[2],
                                                            with[3], with[4], with[5]);
}

}  // namespace

extern "C" [[gnu::used, gnu::visibility("hidden")]] void run_from_stub(const StubFrame& frame) {
  run(*Encoding::decode(frame.instruction(), frame.registers));
}

Counts counts() { return totals; }
void leave_code_unchanged() { takes_shortcuts = false; }

}  // namespace kvattn::tests::amx

// NOLINTNEXTLINE(cert-dcl50-cpp,readability-inconsistent-declaration-parameter-name): it is libc's
extern "C" long syscall(long number, ...) noexcept {
  long arguments[6];
  std::va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  return kvattn::tests::amx::answer(number, arguments);
}
