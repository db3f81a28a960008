// ModelCache.
#include "cache_methods.hpp"
#include "layer_specs.hpp"
#include "step.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

using namespace nb::literals;

TokenMark to_mark(nb::handle mark) {
  if (!nb::isinstance(mark, classes().token_mark)) {
    refuse("a mark is a ", type_text(mark), "; it must be a kvattn.TokenMark");
  }
  // A hash may be signed, as Python's are, or not.
  const nb::object given = mark.attr("key");
  std::uint64_t key = 0;
  if (!nb::try_cast(given, key)) key = static_cast<std::uint64_t>(to_index("a mark's key", given));
  return {to_index("a mark's first", mark.attr("first")),
          to_index("a mark's end", mark.attr("end")), key};
}

std::vector<TokenMark> to_marks(nb::handle given) {
  std::vector<TokenMark> marks;
  if (given.is_none()) return marks;
  if (!nb::hasattr(given, "__iter__")) {
    refuse("marks is a ", type_text(given), "; it must be a list of TokenMark");
  }
  for (const nb::handle mark : given) marks.push_back(to_mark(mark));
  return marks;
}

/// Returns `use(cache)`, with the cache locked for a change that a trace could not repeat.
template <class Use>
auto change(SharedModel& self, Use use) {
  refuse_if_traced("change a ModelCache");
  const Locks locks(&self, Access::write);
  return use(self.cache);
}

template <class Result, class... Arguments>
auto changing(Result (ModelCache::*member)(Arguments...)) {
  return [member](SharedModel& self, Arguments... arguments) {
    return change(self, [&](ModelCache& cache) { return (cache.*member)(arguments...); });
  };
}

Index create_sequence(SharedModel& self, Index sequence, nb::handle prompt, Index scope,
                      nb::handle given_marks) {
  const auto ids = copy_list<std::int32_t>("prompt", prompt);
  const std::vector<TokenMark> marks = to_marks(given_marks);
  return change(self, [&](ModelCache& cache) {
    return cache.create(sequence, ids, {scope, marks});
  });
}

Index reusable_tokens(SharedModel& self, nb::handle prompt, Index scope, nb::handle given_marks) {
  const auto ids = copy_list<std::int32_t>("prompt", prompt);
  const std::vector<TokenMark> marks = to_marks(given_marks);
  const Locks locks(&self, Access::read);
  return self.cache.reusable(ids, {scope, marks});
}

SharedStep* begin_step(nb::pointer_and_handle<SharedModel> self, nb::handle batch,
                       nb::handle given) {
  refuse_if_watched("begin a step");
  const Tensor ids = read_numbers("ids", given);
  Requests requests = Requests::for_ids(batch, ids);
  return new SharedStep(self.h, std::move(requests), ids.copy<std::int32_t>());
}

bool can_begin_step(SharedModel& self, nb::handle batch, nb::handle given) {
  if (given.is_none()) {
    const Requests requests(batch, 1);
    const Locks locks(&self, Access::read);
    return self.cache.can_begin(requests.all());
  }
  const Tensor tensor = read_numbers("ids", given);
  const Requests requests = Requests::for_ids(batch, tensor);
  const auto ids = tensor.copy<std::int32_t>();
  const Locks locks(&self, Access::read);
  return self.cache.can_begin(requests.all(), ids);
}

TensorPair read_layer(SharedModel& self, Index layer, Index sequence, Index first,
                      std::optional<Index> end, const std::optional<TensorPair>& out) {
  refuse_if_traced("read a ModelCache");
  return read_rows(self, self.shape(layer), {sequence, first, end}, out,
                   [&](const Rows& keys, const Rows& values) {
                     self.cache.read(layer, sequence, first, keys, values);
                   });
}

nb::object read_index(SharedModel& self, Index layer, Index sequence, Index first,
                      std::optional<Index> end, nb::handle out) {
  refuse_if_traced("read a ModelCache");
  const LayerShape& own = self.indexed(layer);
  std::optional<TensorPair> pair;
  if (!out.is_none()) pair.emplace(nb::borrow(out), nb::none());
  const auto read = [&](const Rows& keys, const Rows& /*values*/) {
    self.cache.read_index(layer, sequence, first, keys);
  };
  return read_rows(self, {1, own.index_dim, 0}, {sequence, first, end, own.pool}, pair, read).first;
}

void copy_layer(SharedModel& self, Index layer, Index sequence, SharedCache& target,
                Index target_sequence) {
  refuse_if_traced("read a ModelCache");
  const Locks locks({{&self, Access::read}, {&target, Access::write}});
  self.cache.copy_to(layer, sequence, target.ref(), target_sequence);
}

void bind_sequences(nb::class_<SharedModel>& type) {
  using Self = SharedModel;
  type.def("create", create_sequence, "sequence"_a, "prompt"_a = nb::none(), nb::kw_only(),
           "scope"_a = 0, "marks"_a = nb::none(),
           "Starts a sequence with the longest prefix of a prompt's ids that every layer can go on "
           "from, and returns its length, which leaves at least the last id. Only sequences of one "
           "`scope` share prefixes. `marks` are the prompt's TokenMarks, in rising order.")
      .def("reusable", reusable_tokens, "prompt"_a, nb::kw_only(), "scope"_a = 0,
           "marks"_a = nb::none(), "What create would return.")
      .def(
          "mark",
          [](Self& self, Index sequence, nb::handle given) {
            const TokenMark mark = to_mark(given);
            change(self, [&](ModelCache& cache) { cache.mark(sequence, mark); });
          },
          "sequence"_a, "mark"_a, "Marks tokens that a sequence is yet to get.")
      .def("fork", changing(&ModelCache::fork), "source"_a, "target"_a,
           "Starts `target` as a copy of `source`. They share all their memory until one writes.")
      .def("release", changing(&ModelCache::release), "sequence"_a,
           "Ends a sequence. Its tokens stay for other prompts, until the room is needed.")
      .def("checkpoint", changing(&ModelCache::checkpoint), "sequence"_a,
           "Keeps a sequence as it is now for other prompts and for truncate, until the room is "
           "needed. Returns False if there is none, or if not all its tokens can be reused.")
      .def("drop_prefixes", changing(&ModelCache::drop_prefixes),
           "Forgets all checkpoints and released sequences, and gives free memory back.")
      .def("__contains__", locking<Self>(&ModelCache::contains), "sequence"_a)
      .def("length", locking<Self>(&ModelCache::length), "sequence"_a,
           "A sequence's number of tokens, without those of an open step.")
      .def(
          "step_size",
          [](Self& self, Index sequence, nb::handle given) {
            const auto ids = copy_list<std::int32_t>("ids", given);
            const Locks locks(&self, Access::read);
            return self.cache.step_size(sequence, ids);
          },
          "sequence"_a, "ids"_a,
          "How many of a sequence's next ids to take in one step, so that its states can be saved "
          "where a checkpoint is due. Without recurrent layers, that is all of them.")
      .def("begin", begin_step, "batch"_a.none(), "ids"_a.none(),
           "Takes room in all layers for a batch's new tokens, and returns the Step. Their ids "
           "follow one another, or are [batch][token]. A request without `queries` takes an equal "
           "share of those left.")
      .def("can_begin", can_begin_step, "batch"_a.none(), "ids"_a = nb::none(),
           "Whether there is room for that begin. Without ids, a request takes 1 token unless it "
           "has `queries`.")
      .def("read", read_layer, "layer"_a, "sequence"_a, "first"_a = 0, "end"_a = nb::none(),
           nb::kw_only(), "out"_a = nb::none(),
           "Returns a layer's keys and values, dequantized, as [token][head][dim]: in float32 "
           "NumPy arrays, or in the pair `out`.")
      .def("read_index", read_index, "layer"_a, "sequence"_a, "first"_a = 0, "end"_a = nb::none(),
           nb::kw_only(), "out"_a = nb::none(),
           "As read, for a layer's index keys alone. With a pool, `first` and `end` count those "
           "keys.")
      .def("copy_to", copy_layer, "layer"_a, "sequence"_a, "target"_a, "target_sequence"_a,
           "As copy_sequence, from a layer to a DenseCache or a PagedCache.");
}

void bind_edits(nb::class_<SharedModel>& type) {
  using Self = SharedModel;
  type.def("truncate", changing(&ModelCache::truncate), "sequence"_a, "length"_a,
           "Keeps only a sequence's first tokens. Beyond a window's slack, and with recurrent "
           "layers, that takes a checkpoint there.")
      .def("can_truncate", locking<Self>(&ModelCache::can_truncate), "sequence"_a, "length"_a,
           "Whether that truncate call would succeed.")
      .def("erase", changing(&ModelCache::erase), "sequence"_a, "first"_a, "end"_a,
           "Removes the tokens from `first` up to `end`. The later ones move up, and are not "
           "reused.")
      .def("can_erase", locking<Self>(&ModelCache::can_erase), "sequence"_a, "first"_a, "end"_a,
           "Whether that erase call would succeed.")
      .def("keep", with_positions<Self>(changing(&ModelCache::keep)), "sequence"_a, "first"_a,
           "positions"_a,
           "Of the tokens from `first` on, keeps only those at some rising positions.")
      .def("can_keep", with_positions<Self>(locking<Self>(&ModelCache::can_keep)), "sequence"_a,
           "first"_a, "positions"_a, "Whether that keep call would succeed.");
}

}  // namespace

void bind_model_cache(nb::module_& module) {
  using Self = SharedModel;
  nb::class_<Self> type(
      module, "ModelCache",
      "The cache of a whole model, which holds at most so many `bytes` and reuses prefixes by "
      "itself. It takes memory only as tokens are written. Windows, exact tokens and states resume "
      "from checkpoints, which start `checkpoint_every` tokens apart.",
      nb::is_final(), nb::is_weak_referenceable());
  type.attr("__module__") = "kvattn";
  type.def(
          "__init__",
          [](Self* self, nb::handle layers, Index bytes, Index checkpoint_every, bool huge_pages) {
            refuse_if_traced("make a cache");
            Specs specs(layers);
            new (self) Self(ModelCache(specs.all, {bytes, checkpoint_every, huge_pages}),
                            std::move(specs.shapes));
          },
          "layers"_a, "bytes"_a, nb::kw_only(), "checkpoint_every"_a = ModelSize().checkpoint_every,
          "huge_pages"_a = true)
      .def_static(
          "bytes_for",
          [](nb::handle layers, Index tokens, Index step) {
            return ModelCache::bytes_for(Specs(layers).all, tokens, step);
          },
          "layers"_a, "tokens"_a, "step"_a = 512,
          "A budget in which one sequence can reach so many tokens, in steps of up to `step`.")
      .def("__repr__",
           [](nb::handle self) {
             return nb::str("<ModelCache of {} layers, with {} of {} bytes used>")
                 .format(self.attr("layers"), self.attr("bytes_used")(), self.attr("bytes"));
           })
      .def("__reduce__", refuse_pickling)
      .def("bytes_used", locking<Self>(&ModelCache::bytes_used),
           "All that it holds, with the prefixes that it would evict for room.")
      .def("bytes_live", locking<Self>(&ModelCache::bytes_live),
           "What live sequences and open steps hold.")
      .def_prop_ro("bytes", locking<Self>(&ModelCache::bytes), "The budget.")
      .def_prop_ro("layers", locking<Self>(&ModelCache::layers), "The number of layers.")
      .def_prop_ro("sequences", locking<Self>(&ModelCache::sequences),
                   "The number of live sequences.")
      .def_prop_ro("prefixes", locking<Self>(&ModelCache::prefixes),
                   "The number of checkpoints and released sequences that it holds.");
  bind_sequences(type);
  bind_edits(type);
  show_members(type);
}

}  // namespace kvattn::python
