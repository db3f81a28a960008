// A hash of whole tensors, by which kvattn.transformers tells that a model's weights have changed.
#include <algorithm>
#include <atomic>

#include "shared_cache.hpp"

namespace kvattn::python {
namespace {

std::uint64_t checksum_of(std::span<const std::byte> bytes) {
  detail::Checksum sum;
  sum.add(bytes);
  return sum.value();
}

std::uint64_t checksum_of_tensors(const nb::iterable& given) {
  constexpr std::size_t piece_bytes = 1 << 20;
  std::vector<Tensor> tensors;
  std::vector<std::span<const std::byte>> pieces;
  for (const nb::handle object : given) {
    for (auto rest = tensors.emplace_back("a tensor", object).bytes(); !rest.empty();) {
      pieces.push_back(rest.first(std::min(rest.size(), piece_bytes)));
      rest = rest.subspan(pieces.back().size());
    }
  }
  std::vector<std::uint64_t> sums(pieces.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&](int /*share*/) {
    for (std::size_t i = next++; i < pieces.size(); i = next++) sums[i] = checksum_of(pieces[i]);
  };
  const Threads threads;
  const Locks locks(nullptr, Access::read);
  threads.run(threads.threads(), Task(&work));
  return checksum_of(std::as_bytes(std::span(sums)));
}

}  // namespace

void bind_checksum(nb::module_& module) { module.def("_checksum", checksum_of_tensors); }

}  // namespace kvattn::python
