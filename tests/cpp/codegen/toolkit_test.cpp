#include "codegen/gpu/toolkit.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "support/error.h"

namespace treadle {
namespace {

class Toolkits : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  std::string make(const std::string& name, const std::string& version, bool has_cub) const {
    std::vector<std::string> files = {"include/cuda_fp16.h"};
    if (!version.empty()) files.insert(files.end(), {"lib/libnvrtc.so.13", "lib/libnvrtc-builtins.so." + version});
    if (has_cub) files.emplace_back("include/cccl/cub/block/block_scan.cuh");
    for (const std::string& file : files) {
      std::filesystem::create_directories((root_ / name / file).parent_path());
      const std::ofstream empty(root_ / name / file);
    }
    return root_ / name;
  }

 private:
  std::filesystem::path root_ = testing::TempDir() + "toolkits [" + std::to_string(getpid()) + "]";
};

TEST_F(Toolkits, AWholeOneComesBeforeOneWithoutCub) {
  const std::string whole = make("whole", "13.0", true);
  EXPECT_EQ(find_toolkit({}, {make("torch", "13.0", false), whole}, 0).home, whole);
}

TEST_F(Toolkits, OneThatIsNewerThanTheDriverComesLast) {
  const std::vector<std::string> homes = {make("new", "13.2", true), make("old", "13.0", false)};
  EXPECT_EQ(find_toolkit({}, homes, 13020).home, homes[0]);
  EXPECT_EQ(find_toolkit({}, homes, 12080).home, homes[0]);
  const Toolkit mixed = find_toolkit({}, homes, 13000);
  EXPECT_EQ(mixed.home, homes[1]);
  EXPECT_EQ(mixed.cub, homes[0] + "/include/cccl");
}

TEST_F(Toolkits, TheUsersChoiceCountsIfItHasNvrtc) {
  const std::string other = make("other", "13.0", true);
  const std::string chosen = make("chosen", "13.2", false);
  EXPECT_EQ(find_toolkit({chosen}, {other}, 13000).home, chosen);
  EXPECT_EQ(find_toolkit({make("headers", "", true)}, {other}, 13000).home, other);
}

TEST_F(Toolkits, WithNoneTheErrorNamesThePlaces) {
  const std::string home = make("headers", "", true);
  EXPECT_THAT([&] { find_toolkit({home}, {"/nowhere"}, 0); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(home + ", /nowhere; install treadle[cuda]")));
}

}  // namespace
}  // namespace treadle
