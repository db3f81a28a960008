#include "calls.hpp"

#include <chrono>
#include <thread>

namespace kvattn::python {

nb::str to_python(std::string_view text) {
  PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

std::string type_text(nb::handle object) { return nb::str(object.type().attr("__name__")).c_str(); }

const Classes& classes() {
  const auto find = [](const char* name) {
    return nb::getattr(nb::module_::import_("kvattn._arguments"), name).release();
  };
  static const Classes all{find("PromptInfo"), find("Request"), find("Selection"), find("View"),
                           find("Weights")};
  return all;
}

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
    }
  });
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
