// attend, append_and_attend and merge.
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

/// What `attend` does with the arguments that it shares with `append_and_attend`.
struct Attending {
  Source source;

  explicit Attending(nb::handle cache) : source("cache", cache) {}

  std::vector<const Tensor*> inputs(const Requests& /*requests*/) const { return source.tensors(); }

  void run(std::span<const Request> batch, const ConstRows& queries, const Rows& outputs,
           const Options& options, const Threads& threads) const {
    const Locks locks(source.cache(), Access::read);
    attend(source.view(), batch, queries, outputs, options, threads);
  }
};

/// And what `append_and_attend` does.
struct Stepping {
  Source source;
  NewTokens tokens;

  Stepping(nb::handle cache, nb::handle keys, nb::handle values)
      : source("cache", cache), tokens(keys, values, target().shape) {}

  SharedCache& target() const {
    if (source.cache() == nullptr) {
      refuse("cache is a View; it must be a DenseCache or a PagedCache");
    }
    return *source.cache();
  }

  std::vector<const Tensor*> inputs(const Requests& requests) const {
    requests.check_items(tokens.keys);
    if (!tokens.values) return {&tokens.keys};
    return {&tokens.keys, &*tokens.values};
  }

  void run(std::span<const Request> batch, const ConstRows& queries, const Rows& outputs,
           const Options& options, const Threads& threads) const {
    const Locks locks(&target(), Access::write);
    target().step(batch, tokens, queries, outputs, options, threads);
  }
};

/// `Work` is one of those two, and `Tokens` are its further arguments.
template <class Work, class... Tokens>
nb::object attention_call(nb::handle cache, nb::handle batch, Tokens... tokens,
                          nb::handle query_object, nb::handle out, nb::handle scale,
                          nb::handle causal, std::optional<Index> window,
                          std::optional<Index> lookahead, std::optional<Index> keep_first,
                          nb::handle softcap, nb::handle alibi_slopes, nb::handle sinks,
                          nb::handle bias_object, std::string_view arithmetic,
                          bool accept_coded_past, bool return_lse) {
  const Work work(cache, tokens...);
  const Tensor queries("queries", query_object);
  const ConstRows query_rows = queries.rows();
  Requests requests(batch, queries);
  std::vector<const Tensor*> inputs = work.inputs(requests);
  inputs.push_back(&queries);
  std::optional<Tensor> bias;
  if (!bias_object.is_none()) {
    inputs.push_back(&bias.emplace("bias", bias_object));
    requests.share_bias(*bias, queries);
  }
  const Results results(queries, work.source.value_dim(), out, return_lse);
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
                        .accept_coded_past = accept_coded_past};
  work.run(requests.all(), query_rows, results.outputs().rows(), options, Threads());
  return results.to_return();
}

template <class Call, class... Names>
void def_attention(nb::module_& module, const char* name, Call call, const char* doc,
                   const Names&... tokens) {
  const auto optional = [](const char* option) { return nb::arg(option) = nb::none(); };
  def_watched(module, name, call, nb::arg("cache").none(), nb::arg("batch").none(), tokens...,
              nb::arg("queries").none(), nb::kw_only(), optional("out"), optional("scale"),
              nb::arg("causal") = true, optional("window"), optional("lookahead"),
              optional("keep_first"), optional("softcap"), optional("alibi_slopes"),
              optional("sinks"), optional("bias"), nb::arg("arithmetic") = "fast",
              nb::arg("accept_coded_past") = false, nb::arg("return_lse") = false, doc);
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
  def_attention(module, "attend", &attention_call<Attending>,
                R"(Attends over a cache or a View, and returns the outputs.

By default, a request's queries are its sequence's last tokens. A step that brings new tokens is
append_and_attend's.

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
    accept_coded_past: Whether queries may see their nearest tokens as 4-bit or 3-bit codes, which
        is otherwise refused. It is for a layer that attends to the keys of another.
    return_lse: Whether to return (outputs, lse), as merge takes them.)");
  def_attention(
      module, "append_and_attend", &attention_call<Stepping, nb::handle, nb::handle>,
      R"(Takes one layer's step: appends keys and values, and returns their queries' outputs.

Each query sees the keys that attend would show it after the append, and its near past as exactly as
in decoding, however many tokens the step has. One truncate undoes the step, and an error leaves the
cache as it was.

The arguments are those of a cache's append, and of attend. `values` is None if they are shared with
the keys.)",
      nb::arg("keys").none(), nb::arg("values").none());
  def_watched(module, "merge", merge_call, nb::arg("parts"), nb::kw_only(),
              nb::arg("out") = nb::none(), nb::arg("return_lse") = false,
              "Joins (outputs, lse) pairs over disjoint sets of keys into the result over all of "
              "them. `out` may be the outputs of a part.");
}

}  // namespace kvattn::python
