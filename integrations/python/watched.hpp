// Calls that torch must see. It knows nothing of what the library reads and writes, so while it
// traces or differentiates, they go through the custom operators of kvattn.torch.
#pragma once

#include <functional>
#include <vector>

#include "torch.hpp"

namespace kvattn::python {

/// Leaves a call that has changed nothing yet, so that it starts again as an operator. It returns
/// if the call is within one already.
void restart_as_operator();

/// Refuses a call that a trace cannot repeat. `what` completes "a trace cannot".
void refuse_if_traced(const char* what);

/// The same for a call that takes tensors and has no operator, under any transform of torch.
void refuse_if_watched(const char* what,
                       const char* remedy = "use a DenseCache, a PagedCache or a View");

/// While it lives, this thread's calls run as within an operator: they read the plain numbers of
/// tensors that need gradients.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();

 private:
  bool was_in_operator_;
};

/// Gives a class's methods and properties types that torch.compile knows. It calls nanobind's
/// methods without `self`, and version 2.6 fails on its properties.
void show_members(nb::handle type);

namespace watched {

struct Restart {};

bool needs_operator();
nb::object run_operator(const char* name, const std::vector<const char*>& names,
                        const nb::tuple& arguments);

/// An iterator becomes a tuple, as a call that starts again reads its arguments twice.
template <class T>
decltype(auto) rereadable(T& argument) {
  if constexpr (std::is_base_of_v<nb::handle, T>) {
    using Owner = std::conditional_t<std::is_base_of_v<nb::object, T>, T, nb::object>;
    return PyIter_Check(argument.ptr())
               ? nb::borrow<std::remove_const_t<Owner>>(nb::tuple(argument))
               : nb::borrow<std::remove_const_t<Owner>>(argument);
  } else {
    return (argument);
  }
}

template <class Call, class Result, class... Arguments>
auto wrap(const char* name, const std::vector<const char*>& names, Call call,
          std::function<Result(Arguments...)>* /*signature*/) {
  return [name, names, call](Arguments... given) {
    const auto run = [&](auto&&... arguments) -> Result {
      try {
        if (!needs_operator()) return call(arguments...);
      } catch (const Restart&) {
        // An input needs its gradient.
      }
      [[maybe_unused]] const nb::object result =
          run_operator(name, names, nb::make_tuple<nb::rv_policy::reference>(arguments...));
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    };
    return run(rereadable(given)...);
  };
}

}  // namespace watched

/// As `scope.def`, for a call that takes tensors or changes a cache. All arguments need names.
template <class Scope, class Call, class... Extras>
void def_watched(Scope& scope, const char* name, Call call, const Extras&... extras) {
  std::vector<const char*> names;
  if constexpr (!std::is_same_v<Scope, nb::module_>) names.push_back("self");
  const auto add_name = [&](const auto& extra) {
    if constexpr (requires { extra.name_; }) names.push_back(extra.name_);
  };
  (add_name(extras), ...);
  decltype(std::function(call))* const signature = nullptr;
  scope.def(name, watched::wrap(name, names, call, signature), extras...);
}

}  // namespace kvattn::python
