// attend and merge.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "requests.hpp"
#include "source.hpp"
#include "threads.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

Arithmetic to_arithmetic(std::string_view name) {
  if (name == "fast") return Arithmetic::fast;
  if (name == "exact") return Arithmetic::exact;
  if (name == "relaxed") return Arithmetic::relaxed;
  refuse("arithmetic is '", name, "'; it must be one of fast, exact, relaxed");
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
    lse_.emplace("lse", empty_like(model.object(), shape, /*is_float32=*/true), Access::write);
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

nb::object attend_call(nb::handle cache, nb::handle batch, nb::handle query_object, nb::handle out,
                       nb::handle scale, nb::handle causal, std::optional<Index> window,
                       std::optional<Index> lookahead, std::optional<Index> keep_first,
                       nb::handle softcap, nb::handle alibi_slopes, nb::handle sinks,
                       nb::handle bias_object, std::string_view arithmetic, bool return_lse) {
  const Source source("cache", cache);
  const Tensor queries("queries", query_object);
  const ConstRows query_rows = queries.rows();
  Requests requests(batch, queries);
  std::vector<const Tensor*> inputs = source.tensors();
  inputs.push_back(&queries);
  std::optional<Tensor> bias;
  if (!bias_object.is_none()) {
    inputs.push_back(&bias.emplace("bias", bias_object));
    requests.share_bias(*bias, queries);
  }
  const Results results(queries, source.value_dim(), out, return_lse);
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
                        .arithmetic = to_arithmetic(arithmetic)};
  const Rows output_rows = results.outputs().rows();
  const Threads threads;
  {
    const Locks locks(source.cache(), Access::read);
    attend(source.view(), requests.all(), query_rows, output_rows, options, threads);
  }
  return results.to_return();
}

nb::object merge_call(const nb::iterable& given, nb::handle out, bool return_lse) {
  std::vector<std::pair<nb::object, nb::object>> parts;
  if (!nb::try_cast(nb::tuple(given), parts) || parts.empty()) {
    refuse("parts must have one or more pairs of outputs and lse");
  }
  std::list<Tensor> tensors;
  std::list<std::vector<float>> sums;
  std::vector<Partial> partials;
  for (const auto& [output_object, lse_object] : parts) {
    const Tensor& outputs = tensors.emplace_back("a part's outputs", output_object);
    const ConstRows output_rows = outputs.rows();
    outputs.check_shape(tensors.front().shape());
    std::vector<Index> shape = outputs.shape();
    shape.pop_back();
    Tensor lse("a part's lse", lse_object);
    lse.check_shape(shape);
    if (outputs.is_batch()) lse = {lse.name(), lse_object.attr("swapaxes")(1, 2)};
    partials.push_back({output_rows, sums.emplace_back(lse.copy<float>())});
  }
  const Results results(tensors.front(), partials.front().outputs.dim, out, return_lse);
  for (const Tensor& part : tensors) {
    if (!results.outputs().is_same(part)) results.outputs().check_apart(part);
  }
  const Rows output_rows = results.outputs().rows();
  const std::span<float> lse = results.lse();
  {
    const Locks locks(nullptr, Access::read);
    merge(partials, output_rows, lse);
  }
  return results.to_return();
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto optional = [](const char* name) { return nb::arg(name) = nb::none(); };
  def_watched(module, "attend", attend_call, nb::arg("cache").none(), nb::arg("batch").none(),
              nb::arg("queries").none(), nb::kw_only(), optional("out"), optional("scale"),
              nb::arg("causal") = true, optional("window"), optional("lookahead"),
              optional("keep_first"), optional("softcap"), optional("alibi_slopes"),
              optional("sinks"), optional("bias"), nb::arg("arithmetic") = "fast",
              nb::arg("return_lse") = false,
              R"(Attends over a cache or a View, and returns the outputs.

By default, a request's queries are its sequence's last tokens, so append before you attend.

Args:
    cache: A DenseCache, a PagedCache or a View.
    batch: A sequence's id, a Request, or a list of those.
    queries: [token][head][dim], or [batch][head][token][dim] with an item for each request.
    out: Where to write the outputs. By default they are new, and of the queries' kind and type.
    scale: Multiplies the scores. The default is 1 / sqrt(key_dim).
    causal: Whether later keys are hidden from a query.
    window: How many keys a query sees, up to and including its own.
    lookahead: How many keys it sees after its own, if it is not causal.
    keep_first: How many keys at the start stay visible outside the window.
    softcap: Makes each score softcap * tanh(score / softcap).
    alibi_slopes: For each query head; adds -slope * |position - key|.
    sinks: For each query head, a score that takes part in the softmax but has no value.
    bias: Floats to add to the scores, or bools that are False for hidden keys. It has the axes of
        the queries, with keys in place of dims. An axis of length 1 broadcasts.
    arithmetic: 'fast', 'exact' or 'relaxed'.
    return_lse: Whether to return (outputs, lse), as merge takes them.)");
  def_watched(module, "merge", merge_call, nb::arg("parts"), nb::kw_only(), optional("out"),
              nb::arg("return_lse") = false,
              "Joins (outputs, lse) pairs over disjoint sets of keys into the result over all of "
              "them. `out` may be the outputs of a part.");
}

}  // namespace kvattn::python
