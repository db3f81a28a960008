// The calls that move whole sequences: to and from prompt files, and between caches.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "source.hpp"
#include "watched.hpp"

namespace kvattn::python {
namespace {

using Path = std::filesystem::path;

/// A ModelCache, or the caches of a model's layers. It keeps those alive, whatever becomes of the
/// caller's list.
class Layers {
 public:
  explicit Layers(nb::handle layers) {
    if (nb::try_cast(layers, model_) && model_ != nullptr) return;
    if (!nb::hasattr(layers, "__iter__")) {
      refuse("layers is a ", type_text(layers), "; it must be a list of caches, or a ModelCache");
    }
    objects_ = nb::tuple(layers);
    for (const nb::handle layer : objects_) {
      SharedCache* cache = nullptr;
      if (!nb::try_cast(layer, cache) || cache == nullptr) {
        refuse("a layer is a ", type_text(layer), "; it must be a DenseCache or a PagedCache");
      }
      caches_.push_back(cache);
    }
  }

  /// Returns `use(cache)` or `use(refs)`, with all of them locked.
  template <class Use>
  auto locked(Access access, Use use) const {
    if (model_ != nullptr) {
      const Locks locks(model_, access);
      return use(model_->cache);
    }
    std::vector<Locks::Use> uses;
    std::vector<CacheRef> refs;
    for (SharedCache* const cache : caches_) {
      uses.push_back({cache, access});
      refs.push_back(cache->ref());
    }
    const Locks locks(std::move(uses));
    return use(std::as_const(refs));
  }

 private:
  SharedModel* model_ = nullptr;
  nb::tuple objects_;
  std::vector<SharedCache*> caches_;
};

void save(const Path& path, nb::handle layers, Index sequence, const std::string& model,
          nb::handle tokens, std::uint64_t fingerprint) {
  refuse_if_traced("save a prompt");
  const auto ids = copy_list<std::int32_t>("tokens", tokens);
  Layers(layers).locked(Access::read, [&](const auto& caches) {
    save_prompt(path.string(), caches, sequence, {model, ids, fingerprint});
  });
}

nb::object load(const Path& path, nb::handle layers, Index sequence, const std::string& model,
                nb::handle match, std::uint64_t fingerprint) {
  refuse_if_traced("load a prompt");
  const auto ids = copy_list<std::int32_t>("match", match);
  LoadOptions options{.model = model, .fingerprint = fingerprint};
  if (!match.is_none()) options.match = ids;
  const PromptInfo info = Layers(layers).locked(Access::write, [&](auto& caches) {
    return load_prompt(path.string(), caches, sequence, options);
  });
  return classes().prompt_info(info.length, to_python(info.model), info.tokens, info.fingerprint);
}

/// Returns what `Copy` does, which is `copy_sequence` or `can_copy_sequence`.
template <auto Copy>
auto copy(nb::handle source_object, Index source_sequence, SharedCache& target,
          Index target_sequence) {
  const Source source("source", source_object);
  const Locks locks({{source.cache(), Access::read}, {&target, Access::write}});
  return Copy(source.view(), source_sequence, target.ref(), target_sequence);
}

}  // namespace

void bind_prompts(nb::module_& module) {
  const auto def_file_call = [&](const char* name, auto call, const char* ids, const char* doc) {
    module.def(name, call, nb::arg("path"), nb::arg("layers"), nb::arg("sequence") = 0,
               nb::kw_only(), nb::arg("model") = "", nb::arg(ids) = nb::none(),
               nb::arg("fingerprint") = 0, doc);
  };
  def_file_call(
      "save_prompt", save, "tokens",
      "Saves a sequence of every layer, or of a ModelCache, with the model's name, the tokens' "
      "ids, and a 64-bit hash of the model's weights as its `fingerprint`. The file appears whole "
      "or not at all.");
  def_file_call("load_prompt", load, "match",
                "Replaces a sequence of every layer, or of a ModelCache, with a file's, and "
                "returns a PromptInfo. `model`, if given, must be the saved name, and "
                "`fingerprint` the saved one unless either is 0. With `match`, only the prefix "
                "that those ids share with the saved ones is loaded.");

  const auto def_copy = [&](const char* name, auto call, const char* doc) {
    def_watched(module, name, call, nb::arg("source"), nb::arg("source_sequence"),
                nb::arg("target"), nb::arg("target_sequence"), doc);
  };
  def_copy("copy_sequence", copy<copy_sequence<CacheView>>,
           "Replaces a sequence of a cache with one from any cache or View of the same shape.");
  def_copy("can_copy_sequence", copy<can_copy_sequence<CacheView>>,
           "Whether the target has room for that copy_sequence call.");
}

}  // namespace kvattn::python
