// What every call from Python needs: errors, scalar arguments, and running without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <kvattn/kvattn.hpp>

#include <sstream>
#include <string_view>

namespace kvattn::python {

namespace nb = nanobind;

/// Throws an ArgumentError whose message is the `pieces`.
template <class... Pieces>
[[noreturn, gnu::cold]] void refuse(const Pieces&... pieces) {
  std::ostringstream message;
  ((message << "kvattn: ") << ... << pieces);
  throw ArgumentError(message.str());
}

/// Bytes that are not UTF-8, as a file's name may have, become escapes.
nb::str to_python(std::string_view text);

/// The name of an object's type, for messages.
std::string type_text(nb::handle object);

/// Any integer of Python, NumPy or torch, but no bool. `name` is the argument's, for messages.
Index to_index(const char* name, nb::handle number);

/// Any real number, or nothing for None.
std::optional<float> to_float(const char* name, nb::handle number);

/// An object's truth value. Refuses None and text.
bool to_flag(const char* name, nb::handle flag);

/// The classes of arguments that are written in Python. They are found when the module loads.
struct Classes {
  nb::handle batch, page_bytes, paged_view, prompt_info, request, selection, token_mark, view,
      weights;
  nb::handle tensor_helpers;  // a module
};
const Classes& classes();

/// A function of kvattn._tensors.
nb::object tensor_helper(const char* name);

/// Raises kvattn's errors as the classes of the same names in kvattn._errors.
void translate_errors();

/// Lets other Python threads run while it lives. No Python object may be touched meanwhile.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// Has Python run these around each fork, as `os.register_at_fork` does.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// Each adds a part of the module.
void bind_attention(nb::module_& module);
void bind_caches(nb::module_& module);
void bind_checksum(nb::module_& module);
void bind_config(nb::module_& module);
void bind_indexer(nb::module_& module);
void bind_layer_specs(nb::module_& module);
void bind_model_cache(nb::module_& module);
void bind_own_memory(nb::module_& module);
void bind_prompts(nb::module_& module);
void bind_step(nb::module_& module);
void bind_threads(nb::module_& module);
void bind_watched(nb::module_& module);

/// Makes a fork wait for the calls under way, so that the child gets whole caches and free locks.
void guard_forks();

}  // namespace kvattn::python
