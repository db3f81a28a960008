// select_keys and score_keys.
#include <algorithm>

#include "attention_call.hpp"
#include "source.hpp"
#include "step.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

using namespace nb::literals;

constexpr Index most_entries = Index{1} << 28;  // of a query, as the library allows
constexpr const char* outside_torch = "make it outside the traced or transformed function";

/// The keys that an indexer scores.
class IndexKeys {
 public:
  explicit IndexKeys(nb::handle object) {
    if (!nb::try_cast(object, in_step_) || in_step_ == nullptr) source_.emplace("source", object);
  }

  std::vector<const Tensor*> tensors() const {
    return source_ ? source_->tensors() : std::vector<const Tensor*>();
  }

  /// Returns `use(view)`, with the keys locked and without the GIL.
  template <class Use>
  auto locked(Use use) const {
    if (!source_) return in_step_->locked(use);
    const Locks locks(source_->cache(), Access::read);
    return use(source_->view());
  }

 private:
  const StepIndex* in_step_ = nullptr;
  std::optional<Source> source_;
};

/// The arguments that both calls have.
struct Scoring {
  IndexKeys keys;
  Tensor queries;
  ConstRows query_rows;
  Requests requests;
  std::vector<float> head_weights;
  std::optional<Tensor> bias;
  IndexerOptions options;

  Scoring(nb::handle source, nb::handle batch, nb::handle query_object, nb::handle weight_object,
          nb::handle bias_object, const IndexerOptions& given)
      : keys(source),
        queries("queries", query_object),
        query_rows(queries.rows()),
        requests(batch, queries),
        options(given) {
    if (options.lists < 1 || query_rows.heads % options.lists != 0) {
      refuse("lists is ", options.lists, "; it must divide the ", query_rows.heads, " query heads");
    }
    if (!weight_object.is_none()) {
      head_weights = copy_by_row(Tensor("head_weights", weight_object), queries);
    }
    if (!bias_object.is_none()) requests.share_bias(bias.emplace("bias", bias_object), queries);
  }

  void check_apart(const Tensor& output) const {
    for (const Tensor* const input : keys.tensors()) output.check_apart(*input);
    output.check_apart(queries);
    if (bias) output.check_apart(*bias);
    requests.check_apart(output, {});
  }
};

IndexerOptions to_indexer_options(nb::handle scale, nb::handle causal, std::optional<Index> pool,
                                  Index lists, nb::handle relu, std::string_view arithmetic) {
  return {.scale = to_float("scale", scale).value_or(1),
          .causal = to_flag("causal", causal),
          .pool = pool,
          .lists = lists,
          .relu = to_flag("relu", relu),
          .arithmetic = to_arithmetic(arithmetic)};
}

nb::object select_call(nb::handle source, nb::handle batch, nb::handle queries,
                       nb::handle head_weights, Index count, Index block, Index keep_first,
                       Index keep_last, nb::handle unfinished, nb::handle scale, nb::handle causal,
                       std::optional<Index> pool, Index lists, nb::handle relu, nb::handle bias,
                       std::string_view arithmetic) {
  refuse_if_watched("select keys", outside_torch);
  const Unwatched unwatched;  // a choice has no derivative, so its inputs may need gradients
  const Scoring call(source, batch, queries, head_weights, bias,
                     to_indexer_options(scale, causal, pool, lists, relu, arithmetic));
  detail::check_range("count", count, 1, most_entries / lists);
  std::vector<Index> shape{call.queries.tokens(), count};
  if (lists > 1) shape.insert(shape.begin() + 1, lists);
  const Tensor entries("entries", empty_like(queries, shape, "int32"), Access::write);
  const TopKeys top{.entries = {static_cast<std::int32_t*>(entries.data()),
                                static_cast<std::size_t>(entries.size())},
                    .count = count,
                    .block = block,
                    .keep_first = keep_first,
                    .keep_last = keep_last,
                    .unfinished = to_flag("unfinished", unfinished)};
  const Threads threads;
  const Selection chosen = call.keys.locked([&](const CacheView& view) {
    return select_keys(view, call.requests.all(), call.query_rows, call.head_weights, top,
                       call.options, threads);
  });
  return classes().selection(entries.object(), chosen.block);
}

/// The number of keys in the batch's longest sequence.
Index most_keys(const CacheView& view, std::span<const Request> batch) {
  detail::check_view(view);
  Index most = 0;
  for (const Request& request : batch) {
    most = std::max(most, detail::find_sequence(view, request.sequence).extent.length);
  }
  return most;
}

nb::object score_call(nb::handle source, nb::handle batch, nb::handle queries,
                      nb::handle head_weights, nb::handle out, nb::handle scale, nb::handle causal,
                      std::optional<Index> pool, Index lists, nb::handle relu, nb::handle bias,
                      std::string_view arithmetic) {
  refuse_if_watched("score keys", outside_torch);
  const Scoring call(source, batch, queries, head_weights, bias,
                     to_indexer_options(scale, causal, pool, lists, relu, arithmetic));
  const auto count_keys = [&](const CacheView& view) {
    return most_keys(view, call.requests.all());
  };
  const Threads threads;
  std::vector<Index> shape = call.queries.shape();
  shape[1] = lists;
  for (;;) {
    if (out.is_none()) shape.back() = call.keys.locked(count_keys);
    const Tensor scores("out", out.is_none() ? empty_like(queries, shape, "float32") : out,
                        Access::write);
    const Rows score_rows = scores.rows();
    shape.back() = score_rows.dim;
    scores.check_shape(shape);
    call.check_apart(scores);
    const bool is_done = call.keys.locked([&, is_new = out.is_none()](const CacheView& view) {
      // Another thread may have appended while the tensor was made.
      if (is_new && count_keys(view) != score_rows.dim) return false;
      score_keys(view, call.requests.all(), call.query_rows, call.head_weights, score_rows,
                 call.options, threads);
      return true;
    });
    if (is_done) return scores.object();
  }
}

template <class Call, class... Own>
void def_indexer(nb::module_& module, const char* name, Call call, const char* doc,
                 const Own&... own) {
  module.def(name, call, "source"_a.none(), "batch"_a.none(), "queries"_a.none(),
             "head_weights"_a = nb::none(), nb::kw_only(), own..., "scale"_a = 1.0,
             "causal"_a = true, "pool"_a = nb::none(), "lists"_a = 1, "relu"_a = true,
             "bias"_a = nb::none(), "arithmetic"_a = "fast", doc);
}

}  // namespace

void bind_indexer(nb::module_& module) {
  def_indexer(module, "select_keys", select_call,
              R"(Returns each query's best visible keys, as a Selection for attend.

Its int32 entries are [query][count], or [query][list][count] with several lists, for the queries of
all requests in turn. They rise, and -1 pads them. Of equal scores the earlier key wins. A visible
key whose score is NaN is an ArgumentError.

The other arguments are those of score_keys. They may need gradients here, as a choice has none.

Args:
    count: How many entries each query gets.
    block: So many keys make one entry, whose score is their largest.
    keep_first: How many of the first visible entries are always chosen, within the count.
    keep_last: The same for the last.
    unfinished: With a pool, whether one of the count is for the query's own unfinished pool.)",
              "count"_a, "block"_a = 1, "keep_first"_a = 0, "keep_last"_a = 0,
              "unfinished"_a = false);
  def_indexer(module, "score_keys", score_call,
              R"(Returns an indexer's scores: the sum over heads of weight * relu(query . key).

They have the axes of the queries, with lists in place of heads, and keys in place of dims. A hidden
key's score is -inf.

Args:
    source: A cache or a View with one head, or a Step's index(layer). Only its keys are read.
    batch: A sequence's id, a Request, or a list of those.
    queries: [token][head][dim], or [batch][head][token][dim] with an item for each request.
    head_weights: The axes of the queries, without the last. By default all are 1.
    out: Where to write the scores. By default they are new float32 ones, of the queries' kind, for
        as many keys as the longest sequence has.
    scale: Multiplies each product, before the relu.
    causal: Whether later keys are hidden from a query.
    pool: How many tokens a stored key stands for. A query at token p sees the keys below
        (p + 1) // pool, and each Request must give its `position` in tokens. A Step's index
        knows both.
    lists: Cuts the heads into so many equal groups, each with its own scores.
    relu: Whether negative products count as 0.
    bias: As attend's, with one head. It is added after the sum over heads.
    arithmetic: 'fast', 'exact' or 'relaxed'.)",
              "out"_a = nb::none());
}

}  // namespace kvattn::python
