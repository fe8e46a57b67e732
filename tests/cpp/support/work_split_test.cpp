#include "support/work_split.h"

#include "testing.h"

namespace treadle {
namespace {

TEST(CountBlocks, OneThreadGetsAsFewAsTheCacheAllows) {
  for (const Split split : {Split::Tasks, Split::ByBlock, Split::Nested})
    EXPECT_EQ(count_blocks(split, {100, 48, 5}, 1), 3);
}

TEST(CountBlocks, BlocksAreAddedUntilTheThreadsHaveEqualShares) {
  EXPECT_EQ(count_blocks(Split::Tasks, {20, 48, 4}, 2), 1);
  EXPECT_EQ(count_blocks(Split::Tasks, {20, 48, 3}, 2), 2);
  EXPECT_EQ(count_blocks(Split::Tasks, {100, 48, 1}, 2), 4);
  EXPECT_EQ(count_blocks(Split::ByBlock, {20, 48, 4}, 2), 2);
  EXPECT_EQ(count_blocks(Split::Nested, {20, 48, 1}, 2), 1);
}

TEST(CountBlocks, ManyThreadsEndTogether) {
  EXPECT_EQ(count_blocks(Split::Tasks, {22, 48, 12}, 16), 4);
  EXPECT_EQ(count_blocks(Split::Nested, {196, 18, 1}, 16), 16);
  EXPECT_EQ(count_blocks(Split::Nested, {49, 18, 1}, 16), 4);
}

TEST(CountBlocks, NoBlockIsEmptyOrTooLarge) {
  for (const Split split : {Split::Tasks, Split::ByBlock, Split::Nested}) {
    for (int64_t items = 0; items < 200; ++items) {
      for (const int64_t threads : {1, 2, 3, 16}) {
        const int64_t blocks = count_blocks(split, {items, 7, items % 5}, threads);
        EXPECT_LE(blocks, items);
        EXPECT_GE(blocks * 7, items);
      }
    }
  }
}

TEST(IsUneven, OnlyFewTasksLeaveThreadsIdle) {
  EXPECT_TRUE(is_uneven(3, 2));
  EXPECT_FALSE(is_uneven(4, 2));
  EXPECT_FALSE(is_uneven(101, 2));
  EXPECT_FALSE(is_uneven(4, 16));
  EXPECT_TRUE(is_uneven(12, 16));
}

}  // namespace
}  // namespace treadle
