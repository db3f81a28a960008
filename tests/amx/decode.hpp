// Reads the machine code of a tile instruction.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <optional>

namespace kvattn::tests::amx {

enum class Operation { load_config, store_config, release, zero, load, store, bf16, int8 };

struct Instruction {
  Operation operation = Operation::release;
  int length = 5;
  int tile = 0;  // that it zeroes, loads, stores or adds to
  int left = 0;  // a product's factors
  int right = 0;
  bool left_is_signed = false;
  bool right_is_signed = false;
  std::int64_t start = 0;    // a memory operand's base and displacement
  std::int64_t index = 0;    // and its scaled index, which is the stride of a tile's rows
  bool is_relative = false;  // to its own address
};

/// The bytes that every tile instruction has: a long VEX prefix, an opcode and ModRM.
class Encoding {
 public:
  /// It is empty for any other instruction, and for one with a reserved field that is not clear.
  static std::optional<Instruction> decode(const std::uint8_t* code, const greg_t* registers) {
    constexpr int map_0f38 = 2;
    constexpr int w_and_l = 0x84;
    if (code[0] != 0xc4 || (code[1] & 0x1f) != map_0f38 || (code[2] & w_and_l) != 0) return {};
    const Encoding encoding(code);
    return code[4] >> 6 == 3 ? encoding.on_tiles() : encoding.on_memory(registers);
  }

 private:
  enum Prefix { none, x66, xf3, xf2 };

  explicit Encoding(const std::uint8_t* code) : code_(code) {}

  int opcode() const { return code_[3]; }
  int prefix() const { return code_[2] & 3; }
  int vvvv() const { return ~code_[2] >> 3 & 15; }
  /// Three bits, and a fourth from the VEX prefix, which has it inverted.
  int extended(int low, int bit) const { return (low & 7) | (~code_[1] >> bit & 1) << 3; }
  int reg() const { return extended(code_[4] >> 3, 7); }
  int rm() const { return extended(code_[4], 5); }

  std::optional<Instruction> on_tiles() const {
    Instruction found{.tile = reg(), .left = rm(), .right = vvvv()};
    const bool has_one_operand = opcode() == 0x49 && rm() == 0 && vvvv() == 0;
    if (has_one_operand && prefix() == none && reg() == 0) {
      found.operation = Operation::release;
    } else if (has_one_operand && prefix() == xf2) {
      found.operation = Operation::zero;
    } else if (opcode() == 0x5c && prefix() == xf3) {
      found.operation = Operation::bf16;
    } else if (opcode() == 0x5e) {
      found.operation = Operation::int8;
      found.left_is_signed = prefix() == xf2 || prefix() == xf3;
      found.right_is_signed = prefix() == xf2 || prefix() == x66;
    } else {
      return {};
    }
    return found;
  }

  std::optional<Instruction> on_memory(const greg_t* registers) const {
    Instruction found{.tile = reg()};
    if (vvvv() != 0) return {};
    if (opcode() == 0x49 && reg() == 0 && prefix() <= x66) {
      found.operation = prefix() == none ? Operation::load_config : Operation::store_config;
    } else if (opcode() == 0x4b && prefix() != none && has_sib()) {
      found.operation = prefix() == xf3 ? Operation::store : Operation::load;
    } else {
      return {};
    }
    find_address(registers, found);
    return found;
  }

  bool has_sib() const { return (code_[4] & 7) == 4; }

  void find_address(const greg_t* registers, Instruction& to) const {
    constexpr int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
    const int mod = code_[4] >> 6;
    int base = rm();
    if (has_sib()) {
      const int sib = code_[to.length++];
      const int index = extended(sib >> 3, 6);
      if (index != 4) to.index = registers[places[index]] * (1 << (sib >> 6));
      base = extended(sib, 5);
    }
    const bool has_base = mod != 0 || base % 8 != 5;
    if (mod == 1) {
      to.start = (code_[to.length++] ^ 0x80) - 0x80;
    } else if (mod == 2 || !has_base) {
      std::int32_t displacement = 0;
      std::memcpy(&displacement, code_ + to.length, sizeof displacement);
      to.start = displacement;
      to.length += 4;
    }
    if (has_base) {
      to.start += registers[places[base]];
    } else if (!has_sib()) {
      to.is_relative = true;
      to.start += reinterpret_cast<std::int64_t>(code_ + to.length);
    }
  }

  const std::uint8_t* code_;
};

template <class T>
T* at_address(std::int64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kvattn::tests::amx
