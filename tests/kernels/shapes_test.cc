#include <random>

#include "kernels/base/text.h"
#include "kernels/blocking.h"
#include "tests/support/checks.h"

namespace quantd::testing {
namespace {

using kernels::Blocking;

TEST(BlockingTest, ScaleShapesDropTheAxesThatABlockCovers) {
  const struct {
    Shape shape, block, want;
  } cases[] = {{{14, 32, 3, 3}, {1, 8, 3, 3}, {14, 4}},
               {{2, 8}, {1, 8}, {2}},
               {{4, 8, 3, 3}, {1, 4, 1, 1}, {4, 2, 3, 3}},
               {{1, 8}, {1, 4}, {1, 2}},
               {{6, 8}, {-1, -1}, {}},
               {{}, {}, {}}};
  for (const auto& [shape, block, want] : cases) {
    EXPECT_EQ(Must(Blocking::Create(shape, block)).scale_shape(), want) << ShapeString(shape);
  }
}

TEST(BlockingTest, EverySlabPutsEveryElementInItsBlock) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400; ++trial) {
    Shape shape, block;
    for (size_t axis = 1 + random() % 5; axis > 0; --axis) {
      block.push_back(1 + static_cast<int64_t>(random() % 3));
      shape.push_back(block.back() * (1 + static_cast<int64_t>(random() % 3)));
    }
    const Blocking blocking = Must(Blocking::Create(shape, block));
    const int64_t length = blocking.SlabLength(1 + static_cast<int64_t>(random() % 60));
    int64_t element = 0;
    for (int64_t first = 0; first < shape[0]; first += length) {
      const auto [index, start, count, first_block, layout] = blocking.Slice(first, length);
      ASSERT_EQ(start, element);
      for (int64_t i = 0; i < layout.rows * layout.cols; ++i, ++element) {
        int64_t want = 0;
        for (int64_t axis = 0, stride = ElementCount(shape); axis < std::ssize(shape); ++axis) {
          stride /= shape[axis];
          want = want * (shape[axis] / block[axis]) + element / stride % shape[axis] / block[axis];
        }
        ASSERT_EQ(first_block + layout.BlockRow(i / layout.cols) * layout.blocks_per_row() +
                      i % layout.cols / layout.block_cols,
                  want)
            << ShapeString(shape) << ShapeString(block);
      }
    }
    ASSERT_EQ(element, ElementCount(shape));
  }
}

TEST(ByteSizeTest, ChecksItsProducts) {
  EXPECT_EQ(Must(ByteSize(DType::kBF16, Shape{524'289, 4096})), int64_t{524'289} * 4096 * 2);
  EXPECT_EQ(Must(ByteSize(DType::kF4, Shape{2, 3})), 3);
  EXPECT_TRUE(Fails(ByteSize(DType::kF4, Shape{3}), kInvalid, {"whole bytes"}));
  EXPECT_TRUE(Fails(ByteSize(DType::kF32, Shape{-1}), kInvalid, {"negative"}));
  EXPECT_TRUE(Fails(ByteSize(DType::kF32, Shape{0, int64_t{1} << 40, int64_t{1} << 40}), kInvalid,
                    {"2^56"}));
}

TEST(TextTest, QuotingKeepsTextAndDisarmsTheRest) {
  EXPECT_EQ(Quote("层.é"), "\"层.é\"");
  EXPECT_EQ(Quote("a\n\x1b[2J\xff\xc2\x9b"), R"("a\x0a\x1b[2J\xff\xc2\x9b")");
  EXPECT_EQ(Abridge("aé", 2), "a...");
  EXPECT_FALSE(IsUtf8("\xed\xa0\x80"));
  EXPECT_FALSE(IsUtf8("\xc0\x80"));
}

TEST(TextTest, NothingReordersATerminalsLine) {
  EXPECT_EQ(Printable("a\u202eb\u202c\u2066\u2069é"), R"(a\u202eb\u202c\u2066\u2069é)");
}

TEST(TextTest, AListStaysShort) {
  EXPECT_EQ(Listed({"a", "b"}), "a, b");
  EXPECT_THAT(Listed(std::vector<std::string>(70'000, "a")),
              ::testing::EndsWith("a, and 69980 more"));
}

}  // namespace
}  // namespace quantd::testing
