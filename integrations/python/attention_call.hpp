// The arguments and results that all calls of attention have in common.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "requests.hpp"
#include "threads.hpp"

namespace kvattn::python {

inline Arithmetic to_arithmetic(std::string_view name) {
  if (name == "fast") return Arithmetic::fast;
  if (name == "exact") return Arithmetic::exact;
  if (name == "relaxed") return Arithmetic::relaxed;
  refuse("arithmetic is '", name, "'; it must be one of fast, exact, relaxed");
}

/// Refuses True, which would mean 1: the least accurate setting.
inline float to_sample_below(nb::handle share) {
  if (share.ptr() == Py_True) refuse("sample_below is True; it must be a number, such as 0.008");
  return to_float("sample_below", share).value_or(0);
}

/// A call's outputs, which are new unless the caller gave them, and its lse if that is wanted.
class Results {
 public:
  /// The outputs have the shape, kind and type of `model`, except that their last axis is `dim`.
  Results(const Tensor& model, Index dim, nb::handle out, bool with_lse)
      : outputs_(make_outputs(model, dim, out)) {
    if (!with_lse) return;
    std::vector<Index> shape = model.shape();
    shape.pop_back();
    // The library writes lse as [token][head]. For a batch, `to_return` swaps the axes back.
    if (model.is_batch()) std::swap(shape[1], shape[2]);
    lse_.emplace("lse", empty_like(model.object(), shape, "float32"), Access::write);
  }

  const Tensor& outputs() const { return outputs_; }
  std::span<float> lse() const { return lse_ ? lse_->floats() : std::span<float>(); }

  nb::object to_return() const {
    if (!lse_) return outputs_.object();
    const nb::object& lse = lse_->object();
    return nb::make_tuple(outputs_.object(),
                          outputs_.is_batch() ? lse.attr("swapaxes")(1, 2) : lse);
  }

 private:
  static Tensor make_outputs(const Tensor& model, Index dim, nb::handle out) {
    std::vector<Index> shape = model.shape();
    shape.back() = dim;
    Tensor outputs("out", out.is_none() ? empty_like(model.object(), shape) : out, Access::write);
    outputs.check_shape(shape);
    return outputs;
  }

  Tensor outputs_;
  std::optional<Tensor> lse_;
};

/// The body of every call of attention. `Work` is the part in which the calls differ. It is
/// constructed from the `First` arguments, which come before the queries, and has the members
/// `requests`, `value_dim`, `inputs` (the tensors that no output may overlap) and `run`.
template <class Work, class... First>
nb::object attention_call(First... first, nb::handle query_object, nb::handle out, nb::handle scale,
                          nb::handle causal, std::optional<Index> window,
                          std::optional<Index> lookahead, std::optional<Index> keep_first,
                          nb::handle softcap, nb::handle alibi_slopes, nb::handle sinks,
                          nb::handle bias_object, nb::handle selection, std::string_view arithmetic,
                          bool accept_coded_past, nb::handle sample_below, bool return_lse) {
  const Work work(first...);
  const Tensor queries("queries", query_object);
  const ConstRows query_rows = queries.rows();
  Requests requests = work.requests(queries);
  std::vector<const Tensor*> inputs = work.inputs(requests);
  inputs.push_back(&queries);
  std::optional<Tensor> bias;
  if (!bias_object.is_none()) {
    inputs.push_back(&bias.emplace("bias", bias_object));
    requests.share_bias(*bias, queries);
  }
  if (!selection.is_none()) requests.share_selection(selection, queries);
  const Results results(queries, work.value_dim(), out, return_lse);
  for (const Tensor* const input : inputs) results.outputs().check_apart(*input);
  requests.check_apart(results.outputs(), inputs);

  const std::vector<float> slope_list = copy_option<float>("alibi_slopes", alibi_slopes);
  const std::vector<float> sink_list = copy_option<float>("sinks", sinks);
  const Options options{.scale = to_float("scale", scale),
                        .causal = to_flag("causal", causal),
                        .window = window,
                        .lookahead = lookahead,
                        .keep_first = keep_first,
                        .softcap = to_float("softcap", softcap).value_or(0),
                        .alibi_slopes = slope_list,
                        .sinks = sink_list,
                        .lse = results.lse(),
                        .arithmetic = to_arithmetic(arithmetic),
                        .accept_coded_past = accept_coded_past,
                        .sample_below = to_sample_below(sample_below)};
  work.run(requests.all(), query_rows, results.outputs().rows(), options, Threads());
  return results.to_return();
}

/// Calls `define` with the names and defaults of the queries and the options.
template <class Define>
void with_attention_arguments(Define define) {
  const auto optional = [](const char* option) { return nb::arg(option) = nb::none(); };
  define(nb::arg("queries").none(), nb::kw_only(), optional("out"), optional("scale"),
         nb::arg("causal") = true, optional("window"), optional("lookahead"),
         optional("keep_first"), optional("softcap"), optional("alibi_slopes"), optional("sinks"),
         optional("bias"), optional("selection"), nb::arg("arithmetic") = "fast",
         nb::arg("accept_coded_past") = false, optional("sample_below"),
         nb::arg("return_lse") = false);
}

}  // namespace kvattn::python
