#include "calls.hpp"

#include <chrono>
#include <thread>

#include "watched.hpp"

namespace kvattn::python {
namespace {

/// These would be converted to 0 and 1, so that a mask could pass for a list of ids.
bool is_bool(nb::handle number) {
  if (PyLong_Check(number.ptr())) return PyBool_Check(number.ptr());
  if (const std::string type = type_text(number); type == "bool" || type == "bool_") {
    return true;  // NumPy's
  }
  return is_torch_tensor(number) && number.attr("dtype").is(loaded_torch()->module.attr("bool"));
}

}  // namespace

nb::str to_python(std::string_view text) {
  PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

std::string type_text(nb::handle object) { return nb::str(object.type().attr("__name__")).c_str(); }

Index to_index(const char* name, nb::handle number) {
  if (is_bool(number)) refuse(name, " is a bool; it must be an integer");
  Index index = 0;
  const nb::object exact = nb::steal(PyNumber_Index(number.ptr()));
  if (exact.is_valid() && nb::try_cast(exact, index)) return index;
  PyErr_Clear();
  refuse(name, " is ", exact.is_valid() ? "too large" : "a " + type_text(number),
         "; it must be an integer of up to 64 bits");
}

std::optional<float> to_float(const char* name, nb::handle number) {
  if (number.is_none()) return std::nullopt;
  if (needs_gradient(number)) restart_as_operator();
  float value = 0;
  if (!nb::try_cast(number, value)) {
    refuse(name, " is a ", type_text(number), "; it must be a single number");
  }
  return value;
}

bool to_flag(const char* name, nb::handle flag) {
  if (nb::isinstance<nb::str>(flag) || flag.is_none()) {
    refuse(name, " is a ", type_text(flag), "; it must be True or False");
  }
  return static_cast<bool>(nb::bool_(flag));
}

const Classes& classes() {
  const auto find = [](const char* name) {
    return nb::getattr(nb::module_::import_("kvattn._arguments"), name).release();
  };
  static const Classes all{find("Batch"),     find("PageBytes"),
                           find("PagedView"), find("PromptInfo"),
                           find("Request"),   find("Selection"),
                           find("TokenMark"), find("View"),
                           find("Weights"),   nb::module_::import_("kvattn._tensors").release()};
  return all;
}

nb::object tensor_helper(const char* name) { return classes().tensor_helpers.attr(name); }

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto raise = [](const char* kind, const Error& error) {
      const nb::object type = nb::module_::import_("kvattn._errors").attr(kind);
      PyErr_SetObject(type.ptr(), to_python(error.what()).ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const ArgumentError& error) {
      raise("ArgumentError", error);
    } catch (const CapacityError& error) {
      raise("CapacityError", error);
    } catch (const FileError& error) {
      raise("FileError", error);
    } catch (const watched::Restart&) {
      raise("ArgumentError", ArgumentError("kvattn: a tensor requires gradients, which this call "
                                           "cannot give; detach it, or use torch.no_grad()"));
    }
  });
}

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  nb::module_::import_("os").attr("register_at_fork")(
      nb::arg("before") = nb::cpp_function(before),
      nb::arg("after_in_parent") = nb::cpp_function(in_parent),
      nb::arg("after_in_child") = nb::cpp_function(in_child));
}

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting, and has begun to unwind this daemon thread. That would abort the process,
    // so the thread waits here for its end.
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

}  // namespace kvattn::python
