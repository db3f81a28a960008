// Serves many requests with continuous batching, in too little memory for all of them. They share a
// system prompt, which the cache reuses by itself.
#include <kvattn/kvattn.hpp>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <numeric>
#include <vector>

using namespace kvattn;

namespace {

constexpr Index heads = 2;
constexpr Index dim = 32;
constexpr Index chunk = 128;  // the most tokens of one prompt in a step
constexpr Index system_prompt = 1000;
constexpr Index requests = 40;

struct Job {
  Index id;
  std::vector<std::int32_t> text;  // the prompt, and the answer so far
  Index to_generate;
  bool has_run = false;
};

/// The system prompt, and then a question of its own.
Job make_job(Index id) {
  std::vector<std::int32_t> text(static_cast<std::size_t>(system_prompt + 20 + id * 37 % 200));
  std::iota(text.begin(), text.end(), 0);
  std::fill(text.begin() + system_prompt, text.end(), static_cast<std::int32_t>(id));
  return {id, text, 50 + id * 53 % 150};
}

Index unread(const ModelCache& cache, const Job& job) {
  return std::ssize(job.text) - cache.length(job.id);
}

/// A job that is decoding has one token to read, and a prompt up to `most`.
std::vector<Request> batch_of(const ModelCache& cache, const std::vector<Job>& jobs, Index most) {
  std::vector<Request> batch;
  batch.reserve(jobs.size());
  for (const Job& job : jobs) batch.push_back({job.id, std::min(most, unread(cache, job))});
  return batch;
}

/// One pass through the model. A real one computes each layer's queries, keys and values.
void run_step(ModelCache& cache, std::vector<Job>& jobs) {
  const std::vector<Request> batch = batch_of(cache, jobs, chunk);
  std::vector<std::int32_t> ids;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const auto first = jobs[i].text.begin() + cache.length(jobs[i].id);
    ids.insert(ids.end(), first, first + batch[i].queries);
  }
  const std::vector<float> inputs(ids.size() * heads * dim, 1);
  std::vector<float> outputs(inputs.size());
  const ConstRows x = rows(inputs.data(), std::ssize(ids), heads, dim);
  Step step = cache.begin(batch, ids);
  for (Index layer = 0; layer < cache.layers(); ++layer) {
    step.attend(layer, x, x, x, rows(outputs.data(), std::ssize(ids), heads, dim));
  }
  step.commit();
  for (Job& job : jobs) {
    job.has_run = true;
    if (unread(cache, job) > 0) continue;
    job.text.push_back(job.text.back() + 1);  // in place of sampling
    if (--job.to_generate == 0) cache.release(job.id);
  }
  std::erase_if(jobs, [](const Job& job) { return job.to_generate == 0; });
}

}  // namespace

int main() try {
  const LayerSpec full = layer_spec<Store<U8<32>>>({heads, dim});
  const LayerSpec windowed = layer_spec<Store<U8<32>>>({heads, dim}, {.window = 128});
  const LayerSpec layers[] = {windowed, windowed, full, windowed, windowed, full};
  ModelCache cache(layers, {.bytes = 2 * ModelCache::bytes_for(layers, 1500, chunk)});

  std::deque<Job> waiting;
  for (Index id = 0; id < requests; ++id) waiting.push_back(make_job(id));
  std::vector<Job> running;
  const auto put_back_newest = [&] {
    cache.release(running.back().id);  // its tokens stay until their room is needed
    waiting.push_front(std::move(running.back()));
    running.pop_back();
  };

  Index reused = 0;
  Index preempted = 0;
  while (!waiting.empty() || !running.empty()) {
    // One prompt at a time, so that the next can reuse it; and only if all of it has room.
    if (!waiting.empty() && (running.empty() || unread(cache, running.back()) == 1)) {
      const Job& job = running.emplace_back(std::move(waiting.front()));
      waiting.pop_front();
      const Index found = cache.create(job.id, job.text);
      if (running.size() > 1 && !cache.can_begin(batch_of(cache, running, std::ssize(job.text)))) {
        put_back_newest();
      } else if (!job.has_run) {
        reused += found;
      }
    }
    // Answers grow, so a job may have to wait again. It then resumes from what is left of it.
    for (; running.size() > 1 && !cache.can_begin(batch_of(cache, running, chunk)); ++preempted) {
      put_back_newest();
    }
    run_step(cache, running);
  }

  const Index shared = (requests - 1) * system_prompt;
  std::printf("%td requests reused %td of the %td tokens that they share, with %td preemptions\n",
              requests, reused, shared, preempted);
  return reused > shared * 9 / 10 && reused <= shared && preempted > 0 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
