// The errors that the library throws, and the checks that raise them.
#pragma once

#include <kvattn/core/index.hpp>

#include <concepts>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace kvattn {

/// The base of all errors. The call that threw one has changed nothing.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is wrong. The message names it, its value, and what would be right.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// There is no room, in a cache or in memory.
class CapacityError : public Error {
 public:
  using Error::Error;
};

/// A file cannot be written or read, is damaged, or does not fit the caches.
class FileError : public Error {
 public:
  using Error::Error;
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// A piece of a message: text, or a number that is formatted only if the message is needed.
class Piece {
 public:
  Piece(const char* text) : kind_(Kind::text), text_(text) {}
  Piece(const std::string& text) : Piece(text.c_str()) {}
  template <std::integral Integer>
  Piece(Integer number) : kind_(Kind::integer), integer_(static_cast<Index>(number)) {}
  Piece(float number) : kind_(Kind::real), real_(number) {}

  void append_to(std::string& message) const {
    char digits[32] = {};
    if (kind_ == Kind::integer) {
      std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(integer_));
    } else if (kind_ == Kind::real) {
      std::snprintf(digits, sizeof digits, "%g", static_cast<double>(real_));
    }
    message.append(kind_ == Kind::text ? text_ : digits);
  }

 private:
  enum class Kind { text, integer, real };
  Kind kind_;
  union {
    const char* text_;
    Index integer_;
    float real_;
  };
};

[[gnu::cold, gnu::noinline]] inline std::string join(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece& piece : pieces) piece.append_to(text);
  return text;
}

/// Throws the message or, with exceptions off, prints it and aborts.
template <class Kind = ArgumentError>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::initializer_list<Piece> pieces) {
  const std::string message = join({"kvattn: ", join(pieces)});
#ifdef __cpp_exceptions
  throw Kind(message.c_str());
#else
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
#endif
}

[[noreturn]] inline void refuse_memory(Index bytes) {
  fail<CapacityError>({"the system refused ", bytes, " bytes of memory; ask for less"});
}

/// No extent or byte count may exceed this, so sums of a few of them cannot overflow.
inline constexpr Index largest_size = Index{1} << 56;

[[gnu::noinline]] inline void check_range(const char* name, Index value, Index least,
                                          Index most = largest_size) {
  if (value >= least && value <= most) return;
  if (value < least && most == largest_size) {
    fail({name, " is ", value, "; it must be at least ", least});
  }
  fail({name, " is ", value, "; it must be from ", least, " to ", most});
}

/// The size of an allocation. Throws CapacityError if this machine's pointers cannot span it.
inline std::size_t addressable(Index bytes) {
  if (bytes > Index{PTRDIFF_MAX}) refuse_memory(bytes);
  return to_size(bytes);
}

/// The product of two sizes, refused if no machine could address it.
[[gnu::noinline]] inline Index checked_product(Index a, Index b) {
  Index product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > largest_size) {
    fail<CapacityError>({"a size of ", a, " x ", b, " is beyond any address space"});
  }
  return product;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
