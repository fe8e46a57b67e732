// The public headers, on the model that test_format.py describes. Run it from the project's root.

#include <gmock/gmock.h>

#include <fstream>
#include <thread>
#include <treadle/treadle.hpp>

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

#ifdef __x86_64__
constexpr const char* kPath = "tests/formats/1-x86-64-v3.tdl";
#else
constexpr const char* kPath = "tests/formats/1-aarch64-linux.tdl";
#endif

enum Output : uint8_t { kPositive, kTable, kTrail, kFirst, kNoise, kOutputs };

class CApi : public ::testing::Test {
 protected:
  /// Returns the error, or nothing after a success.
  std::string run(const TreadleRunOptions* options = nullptr, size_t count = 2) {
    results.reset(treadle_run(model.get(), inputs, count, options));
    return results ? "" : treadle_last_error();
  }

  std::vector<float> floats(size_t output) const {
    const TreadleTensor& tensor = *treadle_result(results.get(), output);
    const auto* data = static_cast<const float*>(tensor.data);
    return {data, data + tensor.shape[0]};
  }

  std::unique_ptr<TreadleModel, void (*)(TreadleModel*)> model{treadle_load(kPath, nullptr), treadle_model_free};
  std::unique_ptr<TreadleResults, void (*)(TreadleResults*)> results{nullptr, treadle_results_free};
  float x[4] = {1, -2, 3, 4};
  int64_t length = 4;
  int64_t steps = 3;
  TreadleTensor inputs[2] = {{x, {TREADLE_CPU, 0}, 1, {TREADLE_FLOAT, 32, 1}, &length},
                             {&steps, {TREADLE_CPU, 0}, 0, {TREADLE_INT, 64, 1}}};
};

TEST_F(CApi, DescribesTheModel) {
  EXPECT_EQ(treadle_input_count(model.get()), 2);
  EXPECT_EQ(treadle_output_count(model.get()), kOutputs);
  const TreadleTensorInfo& table = *treadle_output(model.get(), kTable);
  EXPECT_STREQ(table.name, "table");
  EXPECT_THAT(std::vector(table.shape, table.shape + table.ndim), ElementsAre(-1, 32));
  EXPECT_STREQ(table.dim_names[0], "n");
  EXPECT_STREQ(treadle_metadata(model.get(), "purpose"), "format test");
  EXPECT_EQ(treadle_metadata(model.get(), "other"), nullptr);
  EXPECT_EQ(treadle_input(model.get(), 2), nullptr);
  EXPECT_STREQ(treadle_last_error(), "there is no input 2; the model has 2");
}

TEST_F(CApi, ResultsOutliveTheModel) {
  ASSERT_EQ(run(), "");
  model.reset();
  EXPECT_THAT(floats(kPositive), ElementsAre(1, 3, 4));
  EXPECT_THAT(floats(kTrail), ElementsAre(1, 2, 3));
}

TEST_F(CApi, FollowsStridesAndOffsetsAndFillsTheCallersArray) {
  const int64_t stride = -1;
  inputs[0].strides = &stride;
  inputs[0].byte_offset = 3 * sizeof(float);
  float positive[3] = {};
  const TreadleTensor own{positive, {TREADLE_CPU, 0}, 1, {TREADLE_FLOAT, 32, 1}, &steps};
  const TreadleTensor* out[kOutputs] = {&own};
  const TreadleRunOptions options{sizeof options, 0, out};
  ASSERT_EQ(run(&options), "");
  EXPECT_THAT(positive, ElementsAre(4, 3, 1));
  EXPECT_EQ(treadle_result(results.get(), kPositive)->data, positive);
}

TEST_F(CApi, NamesWhatIsWrongWithACall) {
  EXPECT_THAT(run(nullptr, 1), HasSubstr("takes 2 inputs"));
  const auto with = [&](auto change) {
    const TreadleTensor good = inputs[0];
    change(inputs[0]);
    std::string error = run();
    inputs[0] = good;
    return error;
  };
  EXPECT_EQ(with([](auto& t) { t.data = nullptr; }), R"(input "x": its data is NULL)");
  EXPECT_EQ(with([](auto& t) { t.shape = nullptr; }), R"(input "x": its shape is NULL)");
  EXPECT_THAT(with([](auto& t) { t.ndim = -1; }), HasSubstr("its ndim is -1"));
  EXPECT_THAT(with([](auto& t) { t.ndim = 99; }), HasSubstr("the limit is 32"));
  EXPECT_THAT(with([](auto& t) { t.device.type = 2; }),
              HasSubstr("in the memory of cuda, but the model was compiled for"));
  EXPECT_THAT(with([](auto& t) { t.device.type = 7; }), HasSubstr("its device type is 7"));
  EXPECT_THAT(with([](auto& t) { t.dtype.lanes = 0; }), HasSubstr("not supported"));
  EXPECT_THAT(with([](auto& t) { t.dtype.code = TREADLE_INT; }), HasSubstr("expected dtype float32, but got int32"));
  length = -1;
  EXPECT_THAT(run(), HasSubstr("negative dimension"));
  length = 0;
  EXPECT_THAT(run(), HasSubstr("out of range"));
  length = 4;
  EXPECT_EQ(run(), "");
  EXPECT_EQ(treadle_run(nullptr, inputs, 2, nullptr), nullptr);
  EXPECT_EQ(treadle_load(nullptr, nullptr), nullptr);
  EXPECT_STREQ(treadle_last_error(), "path is NULL");
}

TEST_F(CApi, ATimeoutAndAMemoryLimitEndAnEndlessLoop) {
  steps = INT64_MAX;
  const TreadleRunOptions options{sizeof options, 0.01};
  EXPECT_THAT(run(&options), HasSubstr("timeout of 0.01 s"));
  const TreadleLoadOptions small{sizeof small, 0, 100'000};
  model.reset(treadle_load(kPath, &small));
  EXPECT_THAT(run(), HasSubstr("its limit is 100000"));
  steps = 2;
  EXPECT_EQ(run(), "");
}

TEST_F(CApi, OptionsMayComeFromOtherReleases) {
  const TreadleRunOptions older{sizeof(size_t), -1};
  EXPECT_EQ(run(&older), "");
  const TreadleRunOptions unsized{};
  EXPECT_THAT(run(&unsized), HasSubstr("set the options' size"));
  struct Newer {
    TreadleRunOptions known{sizeof(Newer)};
    int64_t added = 0;
  } newer;
  EXPECT_EQ(run(&newer.known), "");
  newer.added = 1;
  EXPECT_THAT(run(&newer.known), HasSubstr("does not have"));
}

TEST_F(CApi, LoadsFromMemory) {
  std::string bytes(std::istreambuf_iterator<char>(std::ifstream(kPath, std::ios::binary).rdbuf()), {});
  bytes.back() ^= 1;
  EXPECT_EQ(treadle_load_bytes(bytes.data(), bytes.size(), nullptr), nullptr);
  EXPECT_THAT(treadle_last_error(), HasSubstr("its weights do not match"));
  const TreadleLoadOptions trusting{sizeof trusting, 0, 0, 1};
  model.reset(treadle_load_bytes(bytes.data(), bytes.size(), &trusting));
  bytes.assign(bytes.size(), 0);
  EXPECT_EQ(run(), "");
}

TEST(CppApi, ThreadsShareAModelWhileOthersComeAndGo) {
  const auto shared = treadle::Model::load(kPath, {.threads = 3});
  const auto serve = [&](int64_t thread) {
    for (int64_t call = 0; call < 300; ++call) {
      const treadle::Model model = call % 50 == 0 ? treadle::Model::load(kPath, {.threads = 2}) : shared;
      const std::vector<float> x((call * 37 + thread) % 3000, static_cast<float>(thread + 1));
      const std::vector<treadle::Tensor> inputs = {{x.data(), {std::ssize(x)}}, {&call, {}}};
      if (x.empty()) {
        EXPECT_THROW(model.run(inputs), treadle::Error);
        continue;
      }
      const std::vector<treadle::Tensor> results = model.run(inputs);
      ASSERT_EQ(results[kPositive].elements<float>().size(), x.size());
      ASSERT_EQ(results[kTable].elements<float>().back(), x[0] * (31 * 16 + 32 * 120));
      ASSERT_EQ(results[kTrail].shape()[0], call);
      EXPECT_THROW(results[kTable].elements<int32_t>(), treadle::Error);
    }
  };
  std::vector<std::jthread> threads;
  for (int64_t thread = 0; thread < 8; ++thread) threads.emplace_back(serve, thread);
}

}  // namespace
