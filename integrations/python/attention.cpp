// attend, append_and_attend and merge.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "attention_call.hpp"
#include "source.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

/// The `Work` of `attend`, as `attention_call` takes it.
struct Attending {
  Source source;
  nb::handle given_batch;

  Attending(nb::handle cache, nb::handle batch) : source("cache", cache), given_batch(batch) {
    if (source.value_dim() > 0) return;
    if (source.cache() != nullptr) {
      refuse("cache has no values, so only select_keys and score_keys can use it");
    }
    refuse(
        "to attend, a View needs either values, or the value_dim of values that lie within its "
        "keys");
  }

  Requests requests(const Tensor& queries) const {
    return {given_batch, queries, source.packed_tokens()};
  }
  Index value_dim() const { return source.value_dim(); }
  std::vector<const Tensor*> inputs(const Requests& /*requests*/) const { return source.tensors(); }

  void run(std::span<const Request> batch, const ConstRows& queries, const Rows& outputs,
           const Options& options, const Threads& threads) const {
    const Locks locks(source.cache(), Access::read);
    attend(source.view(), batch, queries, outputs, options, threads);
  }
};

/// The `Work` of `append_and_attend`.
struct Stepping {
  Attending attending;
  NewTokens tokens;

  Stepping(nb::handle cache, nb::handle batch, nb::handle keys, nb::handle values)
      : attending(cache, batch), tokens(keys, values, target().shape) {}

  Requests requests(const Tensor& queries) const { return attending.requests(queries); }
  Index value_dim() const { return attending.value_dim(); }

  SharedCache& target() const {
    if (attending.source.cache() == nullptr) {
      refuse(
          "cache is a View; it must be a DenseCache or a PagedCache. For your own memory, call "
          "write and then attend");
    }
    return *attending.source.cache();
  }

  std::vector<const Tensor*> inputs(const Requests& all) const {
    all.check_items(tokens.keys);
    return tokens.tensors();
  }

  void run(std::span<const Request> batch, const ConstRows& queries, const Rows& outputs,
           const Options& options, const Threads& threads) const {
    const Locks locks(&target(), Access::write);
    target().step(batch, tokens, queries, outputs, options, threads);
  }
};

template <class Call, class... Names>
void def_attention(nb::module_& module, const char* name, Call call, const char* doc,
                   const Names&... tokens) {
  with_attention_arguments([&](const auto&... rest) {
    def_watched(module, name, call, nb::arg("cache").none(), nb::arg("batch").none(), tokens...,
                rest..., doc);
  });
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
    const Tensor lse("a part's lse", lse_object);
    partials.push_back({output_rows, sums.emplace_back(copy_by_row(lse, outputs))});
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
  def_attention(module, "attend", &attention_call<Attending, nb::handle, nb::handle>,
                R"(Attends over a cache or a View, and returns the outputs.

By default, a request's queries are its sequence's last tokens. A step that brings new tokens is
append_and_attend's. Tensors are NumPy's or torch's, and are read in place with any strides.

Args:
    cache: A DenseCache, a PagedCache, a View or a PagedView.
    batch: A sequence's id, a Request, a list of those, or a Batch. Bools are refused, so that a
        mask cannot pass for ids.
    queries: [token][head][dim], or [batch][head][token][dim] with an item for each request. In the
        first form, requests that give no `queries` share equally the tokens that the others leave.
    out: Where to write the outputs, which must not be within an input's memory. By default they are
        new, and of the queries' kind and type.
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
    selection: A Selection for the queries of all requests in turn, as select_keys returns it.
    arithmetic: 'fast', 'exact' or 'relaxed'.
    accept_coded_past: Whether queries may see their nearest tokens as 4-bit or 3-bit codes, which
        is otherwise refused. It is for a layer that attends to the keys of another.
    sample_below: From 0 to 1. In decoding, blocks of values with less than this share of the weight
        may be sampled, which is faster and less accurate. By default all are read.
    return_lse: Whether to return (outputs, lse), as merge takes them. lse is the log of the sum of
        each query's exponentiated scores. It has the axes of the queries, without the last.)");
  def_attention(
      module, "append_and_attend",
      &attention_call<Stepping, nb::handle, nb::handle, nb::handle, nb::handle>,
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
