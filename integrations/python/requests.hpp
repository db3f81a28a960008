// A call's `batch` argument, as the library's requests.
#pragma once

#include <list>

#include "tensor.hpp"

namespace kvattn::python {

/// Owns everything that its requests point to.
class Requests {
 public:
  /// `batch` is a sequence's id, a Request, an iterable of those, or a Batch. A request that does
  /// not say how many `queries` it has gets `default_queries`.
  Requests(nb::handle batch, Index default_queries);

  /// The same for a call with these `rows`. If they are a batch, each item goes to one request.
  /// Otherwise the requests that name no number share equally what the others leave. A Batch may
  /// have `key_starts` only if the call has so many `packed_keys`.
  Requests(nb::handle batch, const Tensor& rows, std::optional<Index> packed_keys = {});

  /// The same for a step with these `ids`, which are a list, or [batch][token].
  static Requests for_ids(nb::handle batch, const Tensor& ids);

  /// The same requests for a call with these `rows`. This object must outlive the result. Biases
  /// and weights are looked up again, as torch can move a tensor's memory between calls.
  Requests borrowed_for(const Tensor& rows) const;

  std::span<const Request> all() const { return requests_; }

  /// Refuses a batch of `rows` unless it has an item for each request, with its number of tokens.
  void check_items(const Tensor& rows) const;

  /// Gives each request its part of a `bias` whose axes follow those of the `queries`.
  void share_bias(const Tensor& bias, const Tensor& queries);

  /// Gives each request its rows of a Selection for all the `queries`.
  void share_selection(nb::handle object, const Tensor& queries);

  /// Refuses a call whose `output` lies in any of the requests' tensors, or whose weights lie in
  /// one of its `inputs`.
  void check_apart(const Tensor& output, std::span<const Tensor* const> inputs) const;

 private:
  Requests() = default;

  void parse(nb::handle batch, std::optional<Index> packed_keys = {});
  void add_all(nb::handle batch, std::optional<Index> packed_keys);
  void size_all(Index queries);
  void check_selections() const;
  void add(nb::handle entry);
  Index share_of(const Tensor& rows) const;
  Bias read_bias(nb::handle object);
  Weights read_weights(nb::handle object);
  Selection read_selection(nb::handle object, const Tensor& entries);

  std::vector<Request> requests_;
  std::vector<std::size_t> unsized_;  // the requests that do not say how many queries they have
  std::vector<std::pair<std::size_t, Tensor>> selections_;  // a request's index, and its entries
  std::vector<std::pair<std::size_t, nb::object>> given_biases_;
  std::vector<std::pair<std::size_t, nb::object>> given_weights_;
  std::list<Tensor> biases_;
  std::list<Tensor> weights_;
  std::list<std::vector<Index>> indices_;
  std::list<std::vector<std::int32_t>> entries_;
};

}  // namespace kvattn::python
