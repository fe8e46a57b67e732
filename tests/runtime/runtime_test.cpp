#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "runtime/context.h"
#include "runtime/machine.h"
#include "runtime/threads/thread_pool.h"

namespace treadle {
namespace {

/// Expects `count` bytes of poison, and leaves zeros there.
void expect_poison(void* memory, int64_t count) {
  const std::span bytes(static_cast<uint8_t*>(memory), count);
  EXPECT_EQ(std::ranges::count(bytes, 0xFF), count);
  std::ranges::fill(bytes, 0);
}

TEST(Context, PoisonsFreshMemoryEachTimeThatItIsAskedFor) {
  const abi::Entry entry = [](abi::Context* context, const void* const*, const int64_t*, const void*) {
    const abi::Table& table = *context->table;
    for (int round = 0; round < 2; ++round) {
      expect_poison(table.segment(context, 0, 100), 100);
      void* scratch = table.scratch(context, 100);
      expect_poison(scratch, 100);
      table.release(context, scratch);
    }
    expect_poison(table.output(context, 0, nullptr), 8);
    expect_poison(table.grow(context, 1, 10), 10);
    auto* grown = static_cast<char*>(table.grow(context, 1, 30));
    EXPECT_EQ(std::count(grown, grown + 10, 0), 10);
    expect_poison(grown + 10, 20);
    return 0;
  };
  Context context(ThreadPool::shared(1));
  char output[8] = {};
  const Call call{.output = [&](int64_t, const int64_t*) { return std::span<char>(output); }, .poisons = true};
  for (int round = 0; round < 2; ++round) context.run(entry, nullptr, nullptr, nullptr, call);
}

using Files = std::map<std::string, std::string>;

template <class Read>
auto read_given(const Files& files, Read read) {
  const std::filesystem::path root = ::testing::TempDir() + "treadle-cgroup-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  auto found = read(root / "self", root);
  std::filesystem::remove_all(root);
  return found;
}

std::optional<int> quota_given(const Files& files) { return read_given(files, cgroup_cpu_quota); }

TEST(Memory, TheTightestLimitAboveTheProcessCounts) {
  EXPECT_EQ(read_given({{"self", "0::/a/b\n"}, {"a/b/memory.max", "max\n"}, {"a/memory.max", "8000000000\n"}},
                       cgroup_memory_limit),
            8000000000);
  EXPECT_EQ(read_given({{"self", "3:memory:/a\n"}, {"memory/memory.limit_in_bytes", "4096\n"}}, cgroup_memory_limit),
            4096);
}

TEST(Cpus, TheTightestQuotaAboveTheProcessCounts) {
  EXPECT_EQ(quota_given({{"self", "0::/a/b\n"},
                         {"a/b/cpu.max", "max 100000\n"},
                         {"a/cpu.max", "250000 100000\n"},
                         {"cpu.max", "800000 100000\n"}}),
            3);
  EXPECT_EQ(quota_given({{"self", "0::/\n"}, {"cpu.max", "max 100000\n"}}), std::nullopt);
}

TEST(Cpus, NodesCountCoresAndStartWithTheNearest) {
  Files files;
  for (int cpu = 0; cpu < 8; ++cpu) {
    const std::string folder = "cpu" + std::to_string(cpu);
    files[folder + "/node" + std::to_string(cpu % 4 / 2) + "/cpulist"] = "";
    files[folder + "/topology/thread_siblings_list"] = std::to_string(cpu % 4) + "," + std::to_string((cpu % 4) + 4);
  }
  const std::vector<NumaNode> nodes = read_given(
      files, [](const std::string&, const std::string& root) { return numa_nodes({0, 2, 3, 4, 6}, 3, root); });
  ASSERT_EQ(nodes.size(), 2);
  EXPECT_EQ(std::pair(nodes[0].cpus, nodes[0].cores), std::pair(std::vector{2, 3, 6}, 2));
  EXPECT_EQ(std::pair(nodes[1].cpus, nodes[1].cores), std::pair(std::vector{0, 4}, 1));
}

TEST(Cpus, VersionOneInsideAContainer) {
  EXPECT_EQ(quota_given({{"self", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n"},
                         {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                         {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}),
            1);
}

}  // namespace
}  // namespace treadle
