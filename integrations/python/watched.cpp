#include "watched.hpp"

#include <utility>

namespace kvattn::python {
namespace {

thread_local bool is_in_operator = false;

nb::object call_unwatched(const nb::callable& function, const nb::dict& arguments) {
  const Unwatched unwatched;
  return function(**arguments);
}

}  // namespace

Unwatched::Unwatched() : was_in_operator_(std::exchange(is_in_operator, true)) {}

Unwatched::~Unwatched() { is_in_operator = was_in_operator_; }

void restart_as_operator() {
  if (!is_in_operator) throw watched::Restart();
}

void refuse_if_traced(const char* what) {
  if (torch_is_tracing()) {
    refuse("a trace of torch cannot ", what, "; do that outside the traced function");
  }
}

void refuse_if_watched(const char* what, const char* remedy) {
  if (watched::needs_operator()) {
    refuse("torch cannot trace, map or differentiate a call that would ", what, "; ", remedy);
  }
}

void show_members(nb::handle type) {
  for (const auto [name, member] : nb::cast<nb::dict>(type.attr("__dict__").attr("copy")())) {
    if (member.type().is(nb::handle(&PyProperty_Type))) {
      nb::setattr(type, name, tensor_helper("plain_property")(member));
    } else if (type_text(member) == "nb_method" && !name.equal(nb::str("__init__"))) {
      nb::setattr(type, name, tensor_helper("plain_method")(member));
    }
  }
}

bool watched::needs_operator() { return torch_is_watching() && !is_in_operator; }

nb::object watched::run_operator(const char* name, const std::vector<const char*>& names,
                                 const nb::tuple& arguments) {
  const nb::dict by_name;
  for (std::size_t i = 0; i < names.size(); ++i) by_name[names[i]] = arguments[i];
  return nb::module_::import_("kvattn.torch").attr("_run")(name, by_name, torch_is_tracing());
}

void bind_watched(nb::module_& module) { module.def("_call_unwatched", call_unwatched); }

}  // namespace kvattn::python
