// The fast kernels' division, on the quotients that lie nearest to a tie between two floats.
#include <gtest/gtest.h>

#include "kernels/cuda/divisor.cuh"

namespace quantd::kernels::cuda {
namespace {

// Of an odd number, modulo 2^32. Each of Newton's steps doubles the bits that are right.
uint32_t InverseOf(uint32_t odd) {
  uint32_t inverse = odd;
  for (int step = 0; step < 4; ++step) inverse *= 2 - odd * inverse;
  return inverse;
}

// A tie is an odd number of 25 bits. For whole x and y, x 2^shift / y misses one by `miss` / y.
TEST(DivisorTest, RoundsTheHardestQuotientsAsDivisionDoes) {
  int64_t wrong = 0, wrong_by_reciprocal = 0;
  for (uint32_t y = (1 << 23) + 1; y < 1 << 24; y += 2) {
    const Divisor divisor(static_cast<float>(y));
    for (const int miss : {-7, -5, -3, -1, 1, 3, 5, 7}) {
      const int64_t tie = (static_cast<uint32_t>(-miss) * InverseOf(y) & 0x1FFFFFF) | 1 << 24;
      for (const int shift : {24, 25}) {
        const auto x = static_cast<float>((tie * y + miss) >> shift);
        wrong += divisor.Of(x) != x / divisor.scale ? 1 : 0;
        wrong_by_reciprocal += x * divisor.reciprocal != x / divisor.scale ? 1 : 0;
      }
    }
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_GT(wrong_by_reciprocal, 1 << 22);
}

TEST(DivisorTest, KeepsTheSignOfZero) {
  EXPECT_TRUE(std::signbit(Divisor(3).Of(-0.0F)));
  EXPECT_FALSE(std::signbit(Divisor(3).Of(0.0F)));
  EXPECT_TRUE(std::signbit(Divisor(1e9F).Of(-1e-44F)));
}

}  // namespace
}  // namespace quantd::kernels::cuda
