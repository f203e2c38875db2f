// GGUF's formats, as ggml defines them.
#include "kernels/codecs/block_codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace quantd::kernels {
namespace {

constexpr auto kCodes = BlockField::kCodes;
constexpr auto kScales = BlockField::kScales;
constexpr auto kOffsets = BlockField::kOffsets;

constexpr LevelTable TableOf(const std::array<float, LevelTable::kCount>& by_code) {
  std::array<int, LevelTable::kCount> order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int code) { return std::pair(by_code[code], code); });
  LevelTable table{.is_used = true};
  std::ranges::copy(by_code, table.by_code);
  for (int i = 0; i < LevelTable::kCount; ++i) {
    table.levels[i] = by_code[order[i]];
    table.codes[i] = static_cast<float>(order[i]);
    if (i == 0) continue;
    if (table.levels[i] == table.levels[i - 1]) table.codes[i] = table.codes[i - 1];
    const float between = (table.levels[i - 1] + table.levels[i]) / 2;
    const auto next_outwards = std::bit_cast<float>(std::bit_cast<uint32_t>(between) + 1);
    table.bounds[i] = between < 0 ? next_outwards : between;
  }
  return table;
}

// Closer together near 0, where most weights are.
constexpr LevelTable kNonLinear =
    TableOf({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
// Twice the values of FP4.
constexpr LevelTable kFp4 = TableOf({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});

constexpr BlockCodec::Fields Fields(std::initializer_list<BlockField> list,
                                    BlockCodec::Fields others = BlockCodec::Fields()) {
  for (const BlockField& field : list) others.all[others.count++] = field;
  return others;
}

// Each is {part, byte, run, bits, low_bit, first, count, shift}.
constexpr auto kQ40 = Fields({{kCodes, 2, 16, 4}});
constexpr auto kQ41 = Fields({{kCodes, 4, 16, 4}});
constexpr auto kQ50 = Fields({{kCodes, 2, 1, 1, 4}, {kCodes, 6, 16, 4}});
constexpr auto kQ51 = Fields({{kCodes, 4, 1, 1, 4}, {kCodes, 8, 16, 4}});
constexpr auto kQ80 = Fields({{kCodes, 2, 32, 8}});
constexpr auto kMxfp4 = Fields({{kCodes, 1, 16, 4}});
constexpr auto kQ2K =
    Fields({{kScales, 0, 16, 4}, {kOffsets, 0, 16, 4, 0, 0, 16, 4}, {kCodes, 16, 32, 2}});
constexpr auto kQ3K = Fields(
    {{kCodes, 0, 32, 1, 2}, {kCodes, 32, 32, 2}, {kScales, 96, 8, 4}, {kScales, 104, 4, 2, 4}});
constexpr auto kQ6K = Fields({{kCodes, 0, 64, 4}, {kCodes, 128, 32, 2, 4}, {kScales, 192, 16, 8}});
constexpr auto kIq4Xs = Fields({{kScales, 2, 1, 2, 4}, {kScales, 4, 1, 4}, {kCodes, 8, 16, 4}});

// Q4_K and Q5_K have sixteen sub-scales of 6 bits in 12 bytes. The first four of each kind leave 2
// bits of their bytes spare, which take the high bits of the last four.
constexpr auto kSixBitScales = Fields({{kScales, 4, 4, 6, 0, 0, 4},
                                       {kScales, 4, 4, 2, 4, 4, 4, 6},
                                       {kScales, 12, 4, 4, 0, 4, 4},
                                       {kOffsets, 8, 4, 6, 0, 0, 4},
                                       {kOffsets, 8, 4, 2, 4, 4, 4, 6},
                                       {kOffsets, 12, 4, 4, 0, 4, 4, 4}});
constexpr auto kQ4K = Fields({{kCodes, 16, 32, 4}}, kSixBitScales);
constexpr auto kQ5K = Fields({{kCodes, 16, 32, 1, 4}, {kCodes, 48, 32, 4}}, kSixBitScales);

// clang-format off
constexpr BlockCodec kCodecs[] = {
    {.name = "q4_0", .values = 32, .bytes = 18, .group = 32, .codes = {-8, 7, 8}, .fields = kQ40},
    {.name = "q4_1", .values = 32, .bytes = 20, .group = 32, .codes = {0, 15},
     .offset_byte = 2, .fields = kQ41},
    {.name = "q5_0", .values = 32, .bytes = 22, .group = 32, .codes = {-16, 15, 16},
     .fields = kQ50},
    {.name = "q5_1", .values = 32, .bytes = 24, .group = 32, .codes = {0, 31},
     .offset_byte = 2, .fields = kQ51},
    // Not -128, which ggml's products cannot negate.
    {.name = "q8_0", .values = 32, .bytes = 34, .group = 32, .codes = {-127, 127}, .fields = kQ80},
    {.name = "q2_k", .values = 256, .bytes = 84, .group = 16, .codes = {0, 3},
     .scales = {0, 15}, .max_offset = 15, .scale_byte = 80, .offset_byte = 82, .fields = kQ2K},
    {.name = "q3_k", .values = 256, .bytes = 110, .group = 16, .codes = {-4, 3, 4},
     .scales = {-32, 31, 32}, .scale_byte = 108, .fields = kQ3K},
    {.name = "q4_k", .values = 256, .bytes = 144, .group = 32, .codes = {0, 15},
     .scales = {0, 63}, .max_offset = 63, .offset_byte = 2, .fields = kQ4K},
    {.name = "q5_k", .values = 256, .bytes = 176, .group = 32, .codes = {0, 31},
     .scales = {0, 63}, .max_offset = 63, .offset_byte = 2, .fields = kQ5K},
    {.name = "q6_k", .values = 256, .bytes = 210, .group = 16, .codes = {-32, 31, 32},
     .scales = {-128, 127}, .scale_byte = 208, .fields = kQ6K},
    {.name = "iq4_nl", .values = 32, .bytes = 18, .group = 32, .codes = {0, 15},
     .table = kNonLinear, .fields = kQ40},
    {.name = "iq4_xs", .values = 256, .bytes = 136, .group = 32, .codes = {0, 15},
     .table = kNonLinear, .scales = {-32, 31, 32}, .fields = kIq4Xs},
    {.name = "mxfp4", .values = 32, .bytes = 17, .group = 32, .codes = {0, 15},
     .table = kFp4, .scale_type = DType::kF8E8M0, .fields = kMxfp4},
};
// clang-format on

// Whether the fields and the floats take each bit of a block exactly once.
constexpr bool FillsItsBytes(const BlockCodec& codec) {
  std::array<int, kMaxBlockValues> sums{};
  for (int i = 0; i < ElementBytes(codec.scale_type); ++i) sums[codec.scale_byte + i] += 0xFF;
  for (int i = 0; codec.has_offsets() && i < 2; ++i) sums[codec.offset_byte + i] += 0xFF;
  for (const BlockField& field : codec.fields) {
    codec.ForEachPlace(field, [&](int /*index*/, int byte, int shift) {
      sums[byte] += ((1 << field.bits) - 1) << shift;
    });
  }
  return std::count(sums.begin(), sums.begin() + codec.bytes, 0xFF) == codec.bytes;
}
static_assert(std::ranges::all_of(kCodecs, FillsItsBytes));

}  // namespace

void BlockCodec::Decode(const std::byte* block, float* x) const {
  const auto* stored = reinterpret_cast<const uint8_t*>(block);
  std::array<std::array<uint8_t, kMaxBlockValues>, 3> parts{};
  for (const BlockField& field : fields) {
    ForEachPlace(field, [&](int index, int byte, int shift) {
      parts[field.part][index] |= (stored[byte] >> shift & ((1 << field.bits) - 1))
                                  << field.low_bit;
    });
  }
  for (int j = 0; j < groups(); ++j) {
    const Line line = LineOf(stored, parts[kScales][j], parts[kOffsets][j]);
    for (int i = j * group; i < (j + 1) * group; ++i) x[i] = ValueOf(parts[kCodes][i], line);
  }
}

std::span<const BlockCodec, kBlockCodecCount> BlockCodecs() { return kCodecs; }

}  // namespace quantd::kernels
