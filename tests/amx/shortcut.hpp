// A signal takes many times as long as a tile product. So an instruction that has raised one can be
// overwritten with a jump to a stub, which keeps its machine code and calls the emulator.
#pragma once

#include <sys/mman.h>

#include <cstddef>

#include "decode.hpp"

namespace kvattn::tests::amx {

struct [[gnu::packed]] Stub {
  std::uint8_t skip_red_zone[5] = {0x48, 0x8d, 0x64, 0x24, 0x80};       // lea rsp, [rsp - 128]
  std::uint8_t call[6] = {0xff, 0x15, 13, 0, 0, 0};                     // call [entry]
  std::uint8_t come_back[8] = {0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0};  // lea rsp, [rsp + 128]
  std::uint8_t jump = 0xe9;
  std::int32_t to_next_instruction = 0;
  void (*entry)() = nullptr;
  std::uint8_t instruction[15] = {};
};

/// What `enter_from_stub` has pushed. The registers are in the order of a signal's context.
struct StubFrame {
  greg_t registers[REG_RSP + 1];
  greg_t flags;
  const std::uint8_t* return_address;

  const std::uint8_t* instruction() const {
    return return_address + (offsetof(Stub, instruction) - offsetof(Stub, come_back));
  }
};

// It saves all registers, and MXCSR, around a call of `run_from_stub(const StubFrame&)`.
extern "C" [[gnu::visibility("hidden")]] void enter_from_stub();
asm(R"(
  .pushsection .text
enter_from_stub:
  pushfq
  push %rsp
  addq $144, (%rsp)
  .irp name, rcx, rax, rdx, rbx, rbp, rsi, rdi, r15, r14, r13, r12, r11, r10, r9, r8
  push %\name
  .endr
  mov %rsp, %rbx
  sub $4096, %rsp
  and $-64, %rsp
  .irp header, 512, 520, 528, 536, 544, 552, 560, 568
  movq $0, \header(%rsp)
  .endr
  mov $0xe6, %eax
  xor %edx, %edx
  xsave (%rsp)
  mov %rbx, %rdi
  call run_from_stub
  mov $0xe6, %eax
  xor %edx, %edx
  xrstor (%rsp)
  mov %rbx, %rsp
  .irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
  pop %\name
  .endr
  add $8, %rsp
  popfq
  ret
  .popsection
)");

/// One thread at a time may call `add`. If the system refuses, the signals go on.
class Shortcuts {
 public:
  static constexpr std::uint8_t jump = 0xe9;

  void add(std::int64_t address, int length) {
    if (tries_ == most_tries) return;
    const std::int64_t place = address / page * page - (1 << 30) + page * tries_++;
    if (mmap(at_address<void>(place), page, PROT_READ | PROT_EXEC,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) != at_address<void>(place)) {
      return;
    }
    const std::int64_t stub_end = place + std::int64_t{offsetof(Stub, entry)};
    Stub stub{.to_next_instruction = static_cast<std::int32_t>(address + length - stub_end),
              .entry = enter_from_stub};
    std::memcpy(stub.instruction, at_address<void>(address), static_cast<std::size_t>(length));
    // Until the jump is whole, a thread that comes here must still get a signal.
    constexpr std::uint8_t illegal = 0x06;
    const auto distance = static_cast<std::int32_t>(place - (address + 5));
    if (write(place, stub) && write(address, illegal) && write(address + 1, distance)) {
      write(address, jump);
    }
  }

 private:
  static constexpr std::int64_t page = 4096;
  static constexpr int most_tries = 10000;

  /// Taking the right to write away again interrupts the other cores, which then see the new code.
  template <class T>
  static bool write(std::int64_t address, const T& code) {
    void* const first = at_address<void>(address / page * page);
    const std::size_t bytes = static_cast<std::size_t>(address % page) + sizeof code;
    if (mprotect(first, bytes, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) return false;
    std::memcpy(at_address<void>(address), &code, sizeof code);
    return mprotect(first, bytes, PROT_READ | PROT_EXEC) == 0;
  }

  int tries_ = 0;
};

}  // namespace kvattn::tests::amx
