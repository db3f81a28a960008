// DenseCache and PagedCache.
#include "cache_methods.hpp"
#include "config.hpp"
#include "requests.hpp"
#include "threads.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

using namespace nb::literals;

/// `ask(cache, requests)`, as a method that takes a batch and the tokens for each of its sequences.
template <class Cache, class Ask>
auto asking_of_append(Ask ask) {
  return [ask](Shared<Cache>& self, nb::handle batch, Index tokens) {
    const Requests requests(batch, tokens);
    const Locks locks(&self, Access::read);
    return ask(self.cache, requests.all());
  };
}

template <class Cache>
void append_rows(Shared<Cache>& self, nb::handle batch, nb::handle key_object,
                 nb::handle value_object) {
  const NewTokens tokens(key_object, value_object, self.shape);
  const Requests requests(batch, tokens.keys);
  const Threads threads;
  const Locks locks(&self, Access::write);
  self.cache.append(requests.all(), tokens.key_rows, tokens.value_rows, threads);
}

template <class Cache>
TensorPair read_own_rows(Shared<Cache>& self, Index sequence, Index first, std::optional<Index> end,
                         const std::optional<TensorPair>& out) {
  return read_rows(self, self.shape, {sequence, first, end}, out,
                   [&](const Rows& keys, const Rows& values) {
                     self.cache.read(sequence, first, keys, values);
                   });
}

template <class Cache>
Shared<Cache>* clone(Shared<Cache>& self) {
  refuse_if_traced("clone a cache");
  const Locks locks(&self, Access::read);
  return new Shared<Cache>(self.cache.clone(), self.config);
}

/// The calls that both kinds of cache have.
template <class Cache>
nb::class_<Shared<Cache>, SharedCache> bind_cache(nb::module_& module, const char* name,
                                                  const char* doc) {
  using Self = Shared<Cache>;
  nb::class_<Self, SharedCache> type(module, name, doc, nb::is_final(),
                                     nb::is_weak_referenceable());
  type.attr("__module__") = "kvattn";
  def_watched(
      type, "append", append_rows<Cache>, "batch"_a.none(), "keys"_a.none(),
      "values"_a = nb::none(),
      "Adds tokens to the sequences that `batch` names, as for attend. Leave out the values "
      "if they are shared with the keys, or if the cache has none.");
  def_watched(type, "read", read_own_rows<Cache>, "sequence"_a = 0, "first"_a = 0,
              "end"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
              "Returns the stored keys and values, dequantized, as [token][head][dim]: in float32 "
              "NumPy arrays, or in the pair `out`. Without values, the second has a dim of 0.");
  def_watched(type, "truncate", locking<Self>(&Cache::truncate), "sequence"_a, "length"_a,
              "Keeps only a sequence's first tokens.");
  def_watched(type, "erase", locking<Self>(&Cache::erase), "sequence"_a, "first"_a, "end"_a,
              "Removes the tokens from `first` up to `end`, and moves the later ones up.");
  def_watched(type, "keep", with_positions<Self>(locking<Self>(&Cache::keep)), "sequence"_a,
              "first"_a, "positions"_a,
              "Of the tokens from `first` on, keeps only those at some rising positions.");
  type.def("can_append", asking_of_append<Cache>([](const Cache& cache, auto batch) {
             return cache.can_append(batch);
           }),
           "batch"_a, "tokens"_a = 1, "Whether each sequence has room for so many more tokens.")
      .def("chunk_size", locking<Self>(&Cache::chunk_size), "sequence"_a, "tokens"_a,
           "How many of a prompt's next tokens to append and attend for at once: all of them, or "
           "at most 64 in a by-channel or compact format.")
      .def("length", locking<Self>(&Cache::length), "sequence"_a = 0,
           "A sequence's number of tokens, with any that a window has freed.")
      .def("can_truncate", locking<Self>(&Cache::can_truncate), "sequence"_a, "length"_a,
           "Whether that truncate call would succeed.")
      .def("can_erase", locking<Self>(&Cache::can_erase), "sequence"_a, "first"_a, "end"_a,
           "Whether the cache has the pages and the window for that erase call.")
      .def("can_keep", with_positions<Self>(locking<Self>(&Cache::can_keep)), "sequence"_a,
           "first"_a, "positions"_a,
           "Whether the cache has the pages and the window for that keep call.")
      .def("shrink", locking<Self>(&Cache::shrink), "Gives unused memory back to the system.")
      .def("clone", clone<Cache>, "A copy with the same sequences and settings.")
      .def("__reduce__", refuse_pickling)
      .def("__copy__", clone<Cache>)
      .def(
          "__deepcopy__", [](Self& self, nb::handle) { return clone(self); }, "memo"_a)
      .def_prop_ro("bytes", locking<Self>(&Cache::bytes), "The memory of the full cache.")
      .def_prop_ro("sequences", locking<Self>(&Cache::sequences), "The number of sequences.");
  return type;
}

/// A cache's repr: a call of its constructor, with its shape and the properties named in `sizes`.
nb::str describe(nb::handle cache, std::initializer_list<const char*> sizes) {
  nb::list arguments;
  arguments.append(nb::repr(cache.attr("config")));
  for (const auto& names : {{"heads", "key_dim", "value_dim"}, sizes}) {
    for (const char* const name : names) {
      arguments.append(nb::str("{}={}").format(name, cache.attr(name)));
    }
  }
  return nb::str("{}({})").format(cache.type().attr("__name__"),
                                  nb::str(", ").attr("join")(arguments));
}

void bind_dense(nb::module_& module) {
  using Cache = AnyDenseCache;
  using Self = Dense;
  bind_cache<Cache>(module, "DenseCache",
                    "One layer's cache, for sequences that are numbered from 0 and all have the "
                    "same capacity. It takes memory only as tokens are written, and with "
                    "`huge_pages` moves it to huge pages, which are faster to read.")
      .def(
          "__init__",
          [](Dense* self, nb::handle given, Index heads, Index key_dim,
             std::optional<Index> value_dim, Index capacity, Index sequences, bool huge_pages) {
            refuse_if_traced("make a cache");
            const Shape shape = to_shape(heads, key_dim, value_dim);
            const CacheConfig config = to_config(given).resolve(shape);
            new (self)
                Dense(make_dense_cache(config, shape, {sequences, capacity, huge_pages}), config);
          },
          "config"_a = nb::none(), nb::kw_only(), "heads"_a, "key_dim"_a,
          "value_dim"_a = nb::none(), "capacity"_a, "sequences"_a = 1, "huge_pages"_a = true)
      .def("__repr__",
           [](nb::handle self) {
             return describe(self, {"capacity", "sequences"});
           })
      .def("grow", locking<Self>(&Cache::grow), "capacity"_a, "Raises the capacity to that total.")
      .def_prop_ro("capacity", locking<Self>(&Cache::capacity), "The tokens in a full sequence.");
}

void bind_paged(nb::module_& module) {
  using Cache = AnyPagedCache;
  using Self = Paged;
  auto type = bind_cache<Cache>(
      module, "PagedCache",
      "One layer's cache, whose sequences have ids that you choose and share a pool "
      "of pages. With a `window`, it keeps only so many of a sequence's last tokens, "
      "its `keep_first` tokens, and `slack` more for rolling back.");
  def_watched(type, "create", locking<Self>(&Cache::create), "sequence"_a,
              "Starts an empty sequence.");
  def_watched(type, "release", locking<Self>(&Cache::release), "sequence"_a, "Ends a sequence.");
  def_watched(type, "fork", locking<Self>(&Cache::fork), "source"_a, "target"_a,
              "Starts `target` as a copy of `source`. They share pages until one is written to.");
  def_watched(
      type, "reorder",
      [](Paged& self, nb::handle sequences, nb::handle parents) {
        const std::vector<Index> targets = copy_list<Index>("sequences", sequences);
        const std::vector<Index> sources = copy_list<Index>("parents", parents);
        const Locks locks(&self, Access::write);
        self.cache.reorder(targets, sources);
      },
      "sequences"_a, "parents"_a, "Makes each sequence a fork of its parent, all at once.");
  def_watched(type, "trim", locking<Self>(&Cache::trim), "sequence"_a,
              "Frees the pages that have left the window.");
  type.def(
          "__init__",
          [](Paged* self, nb::handle given, Index heads, Index key_dim,
             std::optional<Index> value_dim, Index pages, Index page_size,
             std::optional<Index> window, Index keep_first, Index slack, bool huge_pages) {
            refuse_if_traced("make a cache");
            const Shape shape = to_shape(heads, key_dim, value_dim);
            const PagedSize size{pages,      page_size, window.value_or(0),
                                 keep_first, slack,     huge_pages};
            const CacheConfig config = paged_cache_config(to_config(given), shape, size);
            new (self) Paged(make_paged_cache(config, shape, size), config);
          },
          "config"_a = nb::none(), nb::kw_only(), "heads"_a, "key_dim"_a,
          "value_dim"_a = nb::none(), "pages"_a, "page_size"_a = 64, "window"_a = nb::none(),
          "keep_first"_a = 0, "slack"_a = 0, "huge_pages"_a = true)
      .def("__repr__",
           [](nb::handle self) {
             return describe(self, {"pages", "page_size", "window", "keep_first", "slack"});
           })
      .def("__contains__", locking<Self>(&Cache::contains), "sequence"_a)
      .def("grow", locking<Self>(&Cache::grow), "pages"_a, "Raises the pages to that total.")
      .def("pages_needed", asking_of_append<Cache>([](const Cache& cache, auto batch) {
             return cache.pages_needed(batch);
           }),
           "batch"_a, "tokens"_a = 1,
           "The free pages that appending so many tokens to each sequence would use up.")
      .def("pages_held", locking<Self>(&Cache::pages_held), "sequence"_a,
           "The pages that releasing a sequence would free.")
      .def_prop_ro("pages", locking<Self>(&Cache::pages), "The size of the pool.")
      .def_prop_ro("free_pages", locking<Self>(&Cache::free_pages), "The pages not in use.")
      .def_prop_ro("shared_pages", locking<Self>(&Cache::shared_pages),
                   "The pages that several sequences use.")
      .def_prop_ro("page_size", locking<Self>(&Cache::page_size), "The tokens in a page.")
      .def_prop_ro("window", locking<Self>(&Cache::window), "The last tokens kept; 0 for all.")
      .def_prop_ro("keep_first", locking<Self>(&Cache::keep_first), "The first tokens kept.")
      .def_prop_ro("slack", locking<Self>(&Cache::slack), "The tokens that can be rolled back.");
}

}  // namespace

void bind_caches(nb::module_& module) {
  nb::class_<SharedCache>(module, "_Cache")
      .def_prop_ro(
          "heads", [](const SharedCache& self) { return self.shape.heads; }, "The KV heads.")
      .def_prop_ro(
          "key_dim", [](const SharedCache& self) { return self.shape.key_dim; }, "A key's size.")
      .def_prop_ro(
          "value_dim", [](const SharedCache& self) { return self.shape.value_dim; },
          "A value's size, or 0 if it has none.")
      .def_prop_ro(
          "config", [](const SharedCache& self) { return to_python(self.config); },
          "Its CacheConfig, with every choice spelled out.");
  bind_dense(module);
  bind_paged(module);
  for (const char* const name : {"_Cache", "DenseCache", "PagedCache"}) {
    show_members(module.attr(name));
  }
}

}  // namespace kvattn::python
