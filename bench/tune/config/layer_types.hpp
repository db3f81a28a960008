// Works out what each layer of a model is, from any of the ways in which configs spell that.
#pragma once

#include <map>
#include <vector>

#include "tune/config/fields.hpp"

namespace kvattn::bench {

enum class LayerType {
  full,                // attends to the whole context
  sliding,             // to a window
  chunked,             // to its own chunk of the context
  indexed,             // to the keys that an indexer chose
  compressed,          // to a window, and to compressed keys
  compressed_indexed,  // the same, but only to those compressed keys that an indexer chose
  cross,               // to an encoder's output alone
  hybrid,              // is both full and recurrent
  hybrid_sliding,
  recurrent,  // has a state in place of attention, as a convolution has too
  none        // is only feed-forward
};

using LayerTypes = std::vector<LayerType>;
using Vocabulary = std::map<std::string, LayerType>;

/// The field is a list of the vocabulary's words, or a string of its letters.
LayerTypes translate(const Field& field, const Vocabulary& vocabulary);

inline bool is_mimo(const Fields& fields) { return fields.type().starts_with("mimo_v2"); }

inline constexpr Names window_names = {"sliding_window", "sliding_window_size",
                                       "attention_window_size", "local_attention_window",
                                       "window_size"};

/// A type for each layer. It is empty if the config has one type but no count. Throws UnknownModel.
std::vector<LayerType> read_layer_types(const Fields& fields);

/// The type of a layer about which no pattern says anything.
LayerType default_layer_type(const Fields& fields);

}  // namespace kvattn::bench
