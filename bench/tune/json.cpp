// All that a run found, as the JSON that --json writes.
#include <kvattn/attention/prefetch_choice.hpp>
#include <kvattn/simd/simd.hpp>

#include <nlohmann/json.hpp>

#include "common/machine.hpp"
#include "common/set_trial.hpp"
#include "tune/choices.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

using Json = nlohmann::ordered_json;

Json sparsity_json(const Sparsity& sparsity) {
  Json all = {{"indexer", sparsity.is_indexer},
              {"pool", sparsity.pool},
              {"top", sparsity.top},
              {"block", sparsity.block},
              {"lists", sparsity.lists},
              {"keep_first", sparsity.keep_first},
              {"keep_last", sparsity.keep_last},
              {"unfinished", sparsity.unfinished}};
  if (!sparsity.is_indexer) return all;
  all["relu"] = sparsity.relu;
  all["head_weights"] = sparsity.weighted;
  all["offered_keys"] = sparsity.offered * sparsity.offered_block;
  return all;
}

Json workload_json(const Workload& workload) {
  Json all = {{"name", workload.name},
              {"batch", workload.batch},
              {"query_heads", workload.query_heads},
              {"kv_heads", workload.shape.heads},
              {"key_dim", workload.shape.key_dim},
              {"value_dim", workload.shape.value_dim},
              {"tokens", workload.tokens},
              {"capacity", workload.room()},
              {"queries", workload.queries},
              {"cold", workload.cold},
              {"window", workload.window},
              {"mla", workload.latent}};
  if (!workload.sparsity.is_dense()) all["sparse"] = sparsity_json(workload.sparsity);
  return all;
}

Json store_json(const StoreChoice& store, const std::string& kernels) {
  if (store.is_absent) return nullptr;
  return {{"format", detail::to_text(store.format)},
          {"layout", detail::to_text(store.layout)},
          {"kernels", kernels}};
}

Json measurement_json(const Measurement& one, const Workload& workload) {
  return {{"keys", store_json(one.choice.keys, one.key_kernels)},
          {"values", store_json(one.choice.values, one.value_kernels)},
          {"rounds", one.step.size()},
          {"append_us", one.append.median() * 1e6},
          {"attention_us", one.attention.median() * 1e6},
          {"step_us", one.step.median() * 1e6},
          {"gb_per_s", one.gigabytes_per_second(workload)},
          {"bytes_per_token", one.choice.bytes_per_token(workload.shape)},
          {"error", one.errors.total},
          {"arithmetic_error", one.errors.arithmetic}};
}

Json search_json(const Report& report) {
  const auto& [settings, results, advice, prefill, paged] = report;
  Json finalists = Json::array();
  for (const Measurement& one : results.finalists) {
    Json entry = measurement_json(one, settings.workload);
    entry["share_of_read_limit"] = one.share_of_read_limit();
    entry["rank"] = advice.ranks[finalists.size()];
    entry["code"] = to_code(one.choice);
    entry["config"] = to_config_text(one.choice);
    finalists.push_back(entry);
  }
  Json packed = Json::array();
  for (const Measurement& one : results.packed) {
    packed.push_back(measurement_json(one, settings.workload));
    packed.back()["code"] = to_code(one.choice);
  }
  Json screened = Json::array();
  for (const Screened& one : results.screened) {
    Json entry = measurement_json(one.measurement, results.screening_workload);
    entry["side"] = one.side == detail::Side::keys ? "keys" : "values";
    entry["dropped"] = one.dropped;
    entry["same_memory"] = Json::array();
    for (const Layout& same : one.same_memory) {
      entry["same_memory"].push_back(detail::to_text(same));
    }
    screened.push_back(entry);
  }
  return {{"machine",
           {{"cpu", processor().name},
            {"isa", isa()},
            {"isa_fallback", isa_fallback()},
            {"threads", settings.threads}}},
          {"workload", workload_json(settings.workload)},
          {"max_error", settings.max_error},
          {"recommended", finalists[advice.best]},
          {"best_plain", advice.best_plain ? packed[*advice.best_plain] : Json()},
          {"interleaved", results.interleaved},
          {"finalists", finalists},
          {"packed", packed},
          {"screening",
           {{"workload", workload_json(results.screening_workload)}, {"candidates", screened}}}};
}

Json prefetch_json(const std::vector<PrefetchTrial>& trials) {
  Json times;
  for (const PrefetchTrial& trial : trials) {
    times[prefetch_name(trial.choice)] = trial.attention.median() * 1e6;
  }
  return {{"default", prefetch_name(default_prefetch())},
          {"recommended", prefetch_name(advise_prefetch(trials, default_prefetch()))},
          {"attention_us", times}};
}

Json sampling_json(const SamplingTrial& trial) {
  return {{"sample_below", usual_sample_below},
          {"dense_us", trial.dense.median() * 1e6},
          {"sampled_us", trial.sampled.median() * 1e6},
          {"dense_over_sampled", trial.gain()}};
}

Json report_json(const Report& report) {
  Json all = search_json(report);
  if (report.prefill) all["prefill"] = search_json(*report.prefill);
  if (report.paged) all["paged"] = search_json(*report.paged);
  if (!report.results.prefetch.empty()) all["prefetch"] = prefetch_json(report.results.prefetch);
  if (report.results.sampling) all["sampling"] = sampling_json(*report.results.sampling);
  return all;
}

Json kind_json(const LayerKind& kind, const Settings& settings) {
  return {{"description", describe(kind)},
          {"layers", kind.layers},
          {"sharing_layers", kind.sharing_layers},
          {"chunked", kind.attention.chunked},
          {"workload", workload_json(settings.workload)}};
}

Json model_json(const Job& job, Reports reports) {
  Json formats = Json::array();
  for (const Total& total : totals(job, reports)) {
    formats.push_back(
        {{"format", total.format}, {"bytes", total.bytes()}, {"kind_bytes", total.kind_bytes}});
    if (reports.empty()) continue;
    formats.back()["attention_us"] = total.seconds * 1e6;
    if (job.model.has_indexers()) formats.back()["indexers_us"] = total.indexer_seconds * 1e6;
  }
  return {{"name", job.model.name},
          {"tokens", job.model.context},
          {"layers_known", job.model.layers_known},
          {"notes", job.model.notes},
          {"formats", formats}};
}

Json set_json(const SetResult& set) {
  Json all = {{"name", set.name}, {"runs", set.runs}};
  if (!set.runs) return all;
  all["built"] = set.is_built;
  if (!set.is_built) return all;
  all["fallback"] = set.fallback;
  all["failure"] = set.failure;
  for (std::size_t task = 0; task < set.times.size(); ++task) {
    all["rounds"] = set.times[task].size();
    all["attention_us"][set_tasks()[task].workload.name] = set.times[task].median() * 1e6;
  }
  return all;
}

Json sets_json(const SetComparison& comparison) {
  const SetResult* const usual = comparison.usual();
  Json all = {{"threads", comparison.threads},
              {"default", usual == nullptr ? Json() : Json(usual->name)},
              {"noisy", comparison.is_noisy()},
              {"faster", Json::object()}};
  for (std::size_t task = 0; task < set_tasks().size(); ++task) {
    if (const SetResult* const winner = comparison.winner(task)) {
      all["faster"][set_tasks()[task].workload.name] = winner->name;
    }
  }
  for (const SetResult& set : comparison.sets) all["sets"].push_back(set_json(set));
  return all;
}

}  // namespace

std::string to_json(const Job& job, Reports reports, const SetComparison& sets) {
  Json all = {{"model", model_json(job, reports)}};
  if (!reports.empty() && reports.front().paged) {
    all["model"]["code"] = model_cache_code(job, reports);
  }
  for (std::size_t kind = 0; kind < job.searches.size(); ++kind) {
    Json entry = kind_json(job.model.kinds[kind], job.searches[kind]);
    if (!reports.empty()) entry.update(report_json(reports[kind]));
    all["kinds"].push_back(entry);
  }
  if (!sets.sets.empty()) all["instruction_sets"] = sets_json(sets);
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace kvattn::bench
