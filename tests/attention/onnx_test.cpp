// The ONNX project's test cases for its Attention operator, as safetensors files in the folder that
// the CMake option KVATTN_ONNX_CASES names. Each has the tensors `q`, `k`, `v` and `expected` as
// [batch][token][head][dim], optionally `bias` and `lengths`, and the settings in its metadata.
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

class OnnxCase {
 public:
  explicit OnnxCase(const std::string& path) : file_(read_file(path)) {
    std::memcpy(&header_bytes_, file_.data(), sizeof header_bytes_);
    header_ = nlohmann::json::parse(file_.substr(8, header_bytes_));
  }

  void expect_passes(const Layout& layout, Index page_size) const {
    const Tensor queries = tensor("q");
    const Tokens tokens{tensor("k"), tensor("v")};
    const Index sequences = extent("q", 0);
    const Index count = extent("q", 1);
    const Index length = extent("k", 1);
    const StoreChoice store{F32::format, layout};
    const detail::CacheMaker make = any_maker(store, store, page_size);
    const auto cache =
        make({tokens.keys.heads, tokens.keys.dim, tokens.values.dim}, sequences, length);

    const std::vector<float> biases = numbers<float>("bias");
    const std::vector<std::int32_t> lengths = numbers<std::int32_t>("lengths");
    std::istringstream positions(setting("first_query_position"));
    std::vector<Request> batch;
    for (Index s = 0; s < sequences; ++s) {
      const Tokens own = tokens.slice(s * length, length);
      cache.append({{s, length}}, own.keys, own.values, {});
      std::string position;
      std::getline(positions, position, ',');
      Request& request = batch.emplace_back(Request{s, count, std::stoll(position)});
      if (!lengths.empty()) request.end_key = lengths[to_size(s)];
      if (biases.empty()) continue;
      request.bias = bias(&biases[to_size(s * queries.heads * count * length)], count,
                          queries.heads, length, {.query = length, .head = count * length});
    }
    const Tensor expected = tensor("expected");
    Tensor outputs(expected.tokens, expected.heads, expected.dim, 1e30F);
    attend(cache.view(), batch, queries, outputs, options());
    const float tolerance = setting("source_dtype") == "float16" ? 1e-3F : 1e-6F;
    for (std::size_t i = 0; i < expected.data.size(); ++i) {
      ASSERT_NEAR(outputs.data[i], expected.data[i], tolerance) << "element " << i;
    }
  }

 private:
  std::string setting(const char* name) const { return header_.at("__metadata__").at(name); }
  Index extent(const char* name, std::size_t axis) const {
    return header_.at(name).at("shape").at(axis);
  }

  Options options() const {
    Options result{.scale = std::stof(setting("scale")),
                   .causal = setting("causal") == "1",
                   .softcap = std::stof(setting("softcap"))};
    if (const Index left = std::stoll(setting("left_window_size")); left >= 0) {
      result.window = left + 1;
    }
    if (const Index right = std::stoll(setting("right_window_size")); right >= 0) {
      result.lookahead = right;
    }
    return result;
  }

  /// None, if there is no such tensor.
  template <class T>
  std::vector<T> numbers(const char* name) const {
    if (!header_.contains(name)) return {};
    const auto [first, end] = header_.at(name).at("data_offsets").get<std::array<std::size_t, 2>>();
    std::vector<T> result((end - first) / sizeof(T));
    std::memcpy(result.data(), &file_.at(8 + header_bytes_ + first), end - first);
    return result;
  }

  /// With the batch and the tokens as one axis.
  Tensor tensor(const char* name) const {
    Tensor result(extent(name, 0) * extent(name, 1), extent(name, 2), extent(name, 3));
    result.data = numbers<float>(name);
    return result;
  }

  std::string file_;
  std::uint64_t header_bytes_ = 0;
  nlohmann::json header_;
};

TEST(Onnx, EveryCasePassesDenseAndPagedInSeveralLayouts) {
  const std::filesystem::path folder = KVATTN_ONNX_CASES;
  if (folder.empty()) GTEST_SKIP() << "skipped: the CMake option KVATTN_ONNX_CASES names no folder";
  int cases = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.path().extension() != ".safetensors") continue;
    const OnnxCase one(entry.path());
    for (const Layout& layout : typical_layouts) {
      SCOPED_TRACE(entry.path().filename().string() + " in " + detail::to_text(layout));
      for (const Index page_size : {0, 16}) one.expect_passes(layout, page_size);
    }
    ++cases;
  }
  EXPECT_GT(cases, 0) << folder << " holds no case";
  std::printf("%d ONNX cases\n", cases);
}

}  // namespace
}  // namespace kvattn::tests
