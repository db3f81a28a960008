#include "takeover.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>

#include "report.hpp"

namespace kvattn::ggml {

void Takeover::take(const Host& host, ggml_cgraph* graph) {
  Host::current = &host;
  taken_.clear();
  surveyed_ = 0;
  bool has_plain_attention = false;
  for (int i = 0, count = host.graph_n_nodes(graph); i < count; ++i) {
    ggml_tensor& node = *host.graph_node(graph, i);
    if (!host.is_flash_attention(node)) {
      has_plain_attention = has_plain_attention || host.is_plain_attention(node);
    } else {
      consider(host, Node(node));
    }
  }
  if (has_plain_attention) report::flash_attention_is_off();
  report::graph_is_read();

  for (Taken& taken : taken_) {
    ggml_tensor& node = *taken.node.output;
    host.custom_op().apply_to(node);
    const void* const address = &taken;
    std::memcpy(reinterpret_cast<char*>(node.op_params) + spare_params, &address, sizeof address);
  }
}

ggml_status Takeover::give_back(ggml_status status) noexcept {
  for (const Taken& taken : taken_) taken.node.operation.apply_to(*taken.node.output);
  return status;
}

void Takeover::consider(const Host& host, const Node& node) try {
  if (const char* const obstacle = node.obstacle(host)) return report::left(host, node, obstacle);
  const Survey& survey = survey_of(host, node);
  if (survey.favours_ggml(node)) return report::left_for_speed(host, node);
  // Prepares once ahead of the run, so that any error comes while ggml can still have the node.
  attention_.prepare(node, survey, 1);
  taken_.push_back({this, node, &survey});
  report::taken(host, node);
} catch (const std::exception& error) {
  report::left(host, node, error.what());
}

const Survey& Takeover::survey_of(const Host& host, const Node& node) {
  for (std::size_t i = surveyed_; i-- > 0;) {
    if (surveys_[i].fits(node)) return surveys_[i];
  }
  if (surveyed_ == surveys_.size()) surveys_.emplace_back();
  surveys_[surveyed_].reset(node, host);
  return surveys_[surveyed_++];
}

void Takeover::run_node(ggml_tensor* node, int thread, int threads, void* host) noexcept {
  void* address = nullptr;
  std::memcpy(&address, reinterpret_cast<char*>(node->op_params) + spare_params, sizeof address);
  Taken& taken = *static_cast<Taken*>(address);
  Host::current = static_cast<const Host*>(host);
  taken.owner->prepare_once(taken, threads);
  taken.owner->attention_.work(thread, threads);
}

// A custom op has no barrier of its own. So the first thread to arrive prepares, and the others
// wait the microsecond that this takes. ggml's barrier after each node keeps the nodes apart.
void Takeover::prepare_once(Taken& taken, int threads) noexcept {
  const std::atomic_ref stage(taken.stage);
  if (Stage expected = Stage::waiting; !stage.compare_exchange_strong(expected, Stage::preparing)) {
    while (stage != Stage::prepared) std::this_thread::yield();
    return;
  }
  try {
    attention_.prepare(taken.node, *taken.survey, threads);
  } catch (const std::exception&) {  // the graph itself has overwritten the sinks with a NaN
    const ggml_tensor& output = *taken.node.output;
    std::fill_n(static_cast<float*>(output.data),
                output.ne[0] * output.ne[1] * output.ne[2] * output.ne[3], NAN);
  }
  stage = Stage::prepared;
}

}  // namespace kvattn::ggml
