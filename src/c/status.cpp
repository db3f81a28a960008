#include "status.hpp"

#include <kvattn/core/error.hpp>

#include <cstdint>
#include <new>
#include <string>

struct kvattn_status {
  std::int32_t code;
  std::string text;  // empty in the one status that needs no memory
};

namespace kvattn::c {
namespace {

constexpr char no_memory_message[] = "kvattn: the system refused memory; free some, and try again";

kvattn_status* no_memory() {
  static kvattn_status status{KVATTN_CAPACITY_ERROR, {}};
  return &status;
}

kvattn_status* new_status() {
  try {
    throw;
  } catch (const ArgumentError& error) {
    return new kvattn_status{KVATTN_ARGUMENT_ERROR, error.what()};
  } catch (const CapacityError& error) {
    return new kvattn_status{KVATTN_CAPACITY_ERROR, error.what()};
  } catch (const FileError& error) {
    return new kvattn_status{KVATTN_FILE_ERROR, error.what()};
  } catch (const std::bad_alloc&) {
    return no_memory();
  } catch (const std::exception& error) {
    return new kvattn_status{KVATTN_OTHER_ERROR, std::string("kvattn: ") + error.what()};
  } catch (...) {
    return new kvattn_status{KVATTN_OTHER_ERROR, "kvattn: the engine's `run` threw an exception"};
  }
}

}  // namespace

kvattn_status* current_status() noexcept {
  try {
    return new_status();
  } catch (const std::bad_alloc&) {
    return no_memory();
  }
}

}  // namespace kvattn::c

std::int32_t kvattn_status_code(const kvattn_status* status) {
  return status == nullptr ? KVATTN_OK : status->code;
}

const char* kvattn_status_message(const kvattn_status* status) {
  if (status == nullptr) return "";
  return status == kvattn::c::no_memory() ? kvattn::c::no_memory_message : status->text.c_str();
}

void kvattn_status_free(kvattn_status* status) {
  if (status != kvattn::c::no_memory()) delete status;
}
