// Turns the flags into a model, and a search for each of its kinds of layer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tune/settings.hpp"

namespace kvattn::bench {

/// What was typed. A count of 0 was not given.
struct Flags {
  std::optional<std::string> model;
  std::optional<std::string> config;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  Index value_dim = 0;
  std::optional<Index> window;
  bool mla = false;
  Index layers = 0;
  Index tokens = 0;
  Index capacity = 0;
  Index batch = 0;
  Index threads = 0;
  bool hot = false;
  bool cold = false;
  std::vector<std::string> formats;
  std::vector<std::string> layouts = {"all"};
  double max_error = Settings().max_error;
  bool show_screening = false;
  bool describe = false;
  bool report = false;
  bool skip_sets = false;
  std::string json_path;
  std::string svg_path;
};

/// Throws ArgumentError.
Job make_job(const Flags& flags);

}  // namespace kvattn::bench
