// Exact heads and tails on either side: those of the compact formats, and others that no format of
// the library asks for. Every operation must follow from the traits alone.
#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// One of the library's formats, with other exact tokens.
class WithExactTokens {
 public:
  WithExactTokens(Format base, detail::ExactTokens exact, Layout order = Tiled::layout)
      : format(base),
        layout(order),
        info(detail::format_info(base)),
        kernels_(*StoreChoice{base}.spec().kernels) {
    info.exact = exact;
    kernels_.exact = StoreChoice{F16::format}.spec().kernels;
  }

  detail::StoreSpec spec() const { return {format, layout, &kernels_, false, &info}; }

  Format format;
  Layout layout;
  detail::FormatInfo info;

 private:
  detail::Kernels kernels_;
};

struct BothSides {
  WithExactTokens keys;
  WithExactTokens values;
};

std::vector<BothSides> unusual_runs() {
  constexpr detail::ExactTokens all{.head = 16, .tail = 192, .lag = 64};
  return {{{U4<ByChannel>::format, all}, {U4<16>::format, all}},
          {{U4<ByChannel>::format, {0, 192, 64}, Order<1, 2, 0, 3>::layout}, {F32::format, {}}},
          {{U8<ByChannel>::format, {.tail = 128}, Order<0, 2, 3, 1>::layout}, {F32::format, {}}},
          {{Compact3::format, all}, {Compact4::format, all}},
          {{U4<ByChannel>::format, {.tail = 128}}, {Compact3::format, all}},
          {{U8<ByChannel>::format, {.tail = 128}}, {U8<32>::format, {.head = 32, .tail = 64}}},
          {{S8<32>::format, {.head = 16}}, {BF16::format, {}}},
          {{F16::format, {.head = 48}}, {S4<32>::format, {.tail = 128, .lag = 64}}}};
}

/// One side of one sequence with one head of 32 dims, as view/runs.hpp and view/history.hpp
/// describe it.
class SideModel {
 public:
  SideModel(const WithExactTokens& store, detail::Side side)
      : format_(store.format), exact_(store.info.exact), side_(side) {}

  Index length() const { return halves_.tokens; }

  void append(const Tensor& tokens) {
    halves_.extend(as_stored(F16::format, tokens));
    if (!codes_tiles()) return coded_.extend(as_stored(format_, tokens));
    while (coded_.tokens + 64 <= length()) {
      Tensor tile(0, 1, 32);
      for (Index t = 0; t < 64; ++t) {
        tile.extend(halves_.slice(std::max(coded_.tokens + t, exact_.head), 1));
      }
      detail::Range again{std::max(coded_.tokens, exact_.head), decoded_end_};
      if (side_ == detail::Side::keys) again = again.within(worn_);
      coded_.extend(as_tile(tile, !again.empty()));
    }
  }

  bool has_tail() const { return exact_.tail > 0; }
  Index tail_start() const { return length() / 64 * 64 + 64 - exact_.tail; }

  /// Between the head and the tail, only the codes and the pins are left. Tokens before `original`
  /// count as decoded.
  void truncate(Index to, Index original, detail::Range freed) {
    if (to == length()) return;
    for (Index i = exact_.head * 32; i < std::min(to, tail_start()) * 32; ++i) {
      if (std::ranges::any_of(pins_, [&](detail::Range pin) { return pin.contains(i / 32); })) {
        continue;
      }
      halves_.data[to_size(i)] = static_cast<float>(Half(coded_.data[to_size(i)]));
    }
    halves_ = halves_.slice(0, to);
    coded_ = coded_.slice(0, codes_tiles() ? to / 64 * 64 : to);
    decoded_end_ = std::min(to, std::max(decoded_end_, original));
    worn_.end = std::min(worn_.end, to);
    if (codes_tiles() && side_ == detail::Side::keys) pin_last_tile(freed);
  }

  Tensor tokens() const {
    const Index head = std::min(exact_.head, length());
    const Index tail =
        exact_.tail == 0 ? length() : std::max(head, length() / 64 * 64 - exact_.lag);
    Tensor all = halves_.slice(0, head);
    if (tail > head) all.extend(coded_.slice(head, tail - head));
    all.extend(halves_.slice(tail, length() - tail));
    return all;
  }

 private:
  static Tensor as_stored(Format format, const Tensor& tokens) {
    AnyDenseCache plain = make_cache({format}, {F32::format}, {1, 32}, {1, 256, false});
    plain.append(0, tokens, tokens);
    return stored(plain.view(), 0, {0, tokens.tokens}).keys;
  }

  void pin_last_tile(detail::Range freed) {
    const detail::Range last{std::max(length() / 64 * 64, exact_.head), decoded_end_};
    std::erase_if(pins_, [&](detail::Range pin) {
      return pin.first >= last.first || freed.contains(pin.first);
    });
    if (last.empty()) return;
    if (pins_.size() == 3) {
      worn_ = {worn_.empty() ? pins_[1].first : std::min(worn_.first, pins_[1].first),
               worn_.empty() ? pins_[1].end : std::max(worn_.end, pins_[1].end)};
      pins_.erase(pins_.begin() + 1);
    }
    pins_.push_back(last);
  }

  /// Of three tiles, the middle one is read wholly from its codes in every format.
  Tensor as_tile(const Tensor& tile, bool again) const {
    const bool is_keys = side_ == detail::Side::keys;
    AnyDenseCache plain =
        make_cache({format_}, {is_keys ? F32::format : format_}, {1, 32}, {1, 192, false});
    for (int i = 0; i < 3; ++i) plain.append(0, tile, tile);
    const CacheView view = plain.view();
    const detail::SequenceMap sequence = detail::find_sequence(view, 0);
    const detail::Runs runs(is_keys ? view.keys : view.values, sequence);
    detail::Run body = runs.body();
    body.again = {64, again ? 128 : 0};
    body.write(127, {0, 1},
               [&](Index t, Index head) { return detail::row_at(tile, t - 64, head); });
    const Tokens middle = stored(view, 0, {64, 128});
    return is_keys ? middle.keys : middle.values;
  }

  bool codes_tiles() const { return format_.group == ByChannel || bench::is_compact(format_); }

  Format format_;
  detail::ExactTokens exact_;
  detail::Side side_;
  Tensor halves_{0, 1, 32};
  Tensor coded_{0, 1, 32};
  Index decoded_end_ = 0;
  detail::Range worn_;
  std::vector<detail::Range> pins_;  // rising
};

class RunsSimulation {
 public:
  RunsSimulation(const BothSides& sides, const PagedSize& size)
      : cache_(sides.keys.spec(), sides.values.spec(), {1, 32}, size),
        dense_(sides.keys.spec(), sides.values.spec(), {1, 32}, {2, 100000, false}),
        models_(3, {SideModel(sides.keys, detail::Side::keys),
                    SideModel(sides.values, detail::Side::values)}) {
    for (Index id = 0; id < 3; ++id) cache_.create(id);
  }

  void step() {
    const Index id = random_.between(0, 2);
    const Index other = (id + random_.between(1, 2)) % 3;
    const Index kind = random_.between(0, 15);
    if (kind < 7) {
      append(id, random_.between(0, kind < 3 ? 9 : 200));
    } else if (kind < 11) {
      const Index length = cache_.length(id);
      truncate(id, length - random_.between(0, std::min(length, kind < 9 ? 400 : Index{70})));
    } else {
      duplicate(id, other, kind - 11);
    }
    for (Index each = 0; each < 3; ++each) check(each);
  }

 private:
  using Model = std::array<SideModel, 2>;

  Model& model(Index id) { return models_[to_size(id)]; }

  void append(Index id, Index count) {
    if (!cache_.can_append(id, count)) return truncate(id, 0);
    const Tokens tokens = random_.tokens(count, {1, 32});
    cache_.append(id, tokens.keys, tokens.values);
    model(id)[0].append(tokens.keys);
    model(id)[1].append(tokens.values);
  }

  void truncate(Index id, Index length) {
    if (!cache_.can_truncate(id, length)) return;
    cache_.truncate(id, length);
    truncate_model(id, length);
  }

  void truncate_model(Index id, Index length) {
    const detail::Range freed = detail::find_sequence(cache_.view(), id).extent.freed;
    const Index tail_start = model(id)[model(id)[0].has_tail() ? 0 : 1].tail_start();
    for (SideModel& side : model(id)) side.truncate(length, tail_start, freed);
  }

  void duplicate(Index from, Index to, Index way) {
    if (way == 0) {
      cache_.release(to);
      cache_.fork(from, to);
    } else if (way == 1) {
      cache_.reorder({from, to}, {to, from});
      std::swap(model(from), model(to));
      cache_.trim(to);
      cache_.reorder({to}, {from});
    } else if (!can_copy_sequence(cache_, from, cache_, to)) {
      return;
    } else if (way == 2) {
      copy_sequence(cache_, from, dense_, 1);
      copy_sequence(dense_, 1, cache_, to);
    } else {
      return load(from, to,
                  way == 3 ? cache_.length(from) : random_.between(0, cache_.length(from)));
    }
    model(to) = model(from);
  }

  void load(Index from, Index to, Index matching) {
    const std::vector<std::int32_t> ids(to_size(cache_.length(from)));
    save_prompt(folder_ / "a", {cache_}, from, {.tokens = ids});
    const auto match = std::span(ids).first(to_size(matching));
    const Index loaded = load_prompt(folder_ / "a", {cache_}, to, {.match = match}).length;
    if (cache_.window() == 0) {
      EXPECT_GT(loaded, matching - 64);
    }
    model(to) = model(from);
    truncate_model(to, loaded);
  }

  void check(Index id) {
    const Tokens expected{model(id)[0].tokens(), model(id)[1].tokens()};
    ASSERT_EQ(cache_.length(id), expected.size());
    for (const detail::Range held : detail::find_sequence(cache_.view(), id).extent.held()) {
      expect_same_bits(stored(cache_.view(), id, held), expected.slice(held.first, held.size()));
    }
    if (expected.size() == 0) return;
    Options options{.keep_first = cache_.keep_first(), .arithmetic = Arithmetic::exact};
    if (cache_.window() > 0) options.window = cache_.window();
    const Tensor query = random_.tensor(1, 2, 32);
    Tensor outputs = query;
    attend(cache_, id, query, outputs, options);
    detail::RelativeError error;
    error.add(outputs.data, detail::reference_attention(query, expected, options));
    EXPECT_LT(error.value(), 1e-5);
  }

  AnyPagedCache cache_;
  AnyDenseCache dense_;
  std::vector<Model> models_;
  Random random_{3};
  Folder folder_;
};

TEST(Runs, EveryOperationKeepsAnExactHeadAndTailOnEitherSide) {
  for (const BothSides& sides : unusual_runs()) {
    const Index page_size = detail::freeing_multiple(sides.keys.info, sides.values.info);
    const Index pages = 1600 / page_size;
    for (const PagedSize& size :
         {PagedSize{pages, page_size}, PagedSize{pages, page_size, 30, 4, 40}}) {
      RunsSimulation simulation(sides, size);
      for (int i = 0; i < 500; ++i) {
        simulation.step();
        ASSERT_FALSE(HasFailure()) << "in operation " << i << " of " << sides.keys.info.name
                                   << " keys, with window " << size.window;
      }
    }
  }
}

TEST(Runs, AttentionCrossesThemWithAllItsFeatures) {
  for (const BothSides& sides : unusual_runs()) {
    SCOPED_TRACE(sides.keys.info.name);
    const auto make = [&](const Shape& shape, Index sequences, Index capacity) {
      return AnyDenseCache(sides.keys.spec(), sides.values.spec(), shape,
                           {sequences, capacity, false});
    };
    const Threads threads{2};
    Subject subject(detail::erase_maker(make), {{2, 32}, 6}, threads);
    for (const auto check : {detail::attends_at_awkward_lengths, detail::obeys_windows,
                             detail::combines_features, detail::same_bits_on_any_threads}) {
      check(subject);
    }
  }
}

}  // namespace
}  // namespace kvattn::tests
