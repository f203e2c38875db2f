// The block codecs, by the encoder that the CPU has too.
#include "kernels/codecs/scalar_blocks.h"
#include "kernels/cuda/block_codecs.h"
#include "kernels/cuda/sums.cuh"

namespace quantd::kernels::cuda {
namespace {

using scalar::Choice;
using scalar::Values;
using scalar::Work;

// A thread block takes a tile of this many groups, one for each thread. They make whole blocks.
constexpr int kTileGroups = 64;
static_assert(kTileGroups % kMaxBlockGroups == 0);

// In shared memory. A row has one value of every group, and a spare one so that a column's lie in
// different banks.
struct Tile {
  static constexpr int kStride = kTileGroups + 1;
  using Array = float[kMaxGroupValues * kStride];

  Array x, weights, codes, restored;
  // For each group.
  float squares[kTileGroups], scales[kTileGroups], offsets[kTileGroups];
  float s[kTileGroups], t[kTileGroups], d[kTileGroups], m[kTileGroups];

  __device__ static int At(const BlockCodec& codec, int element) {
    return element % codec.group * kStride + element / codec.group;
  }
  __device__ Work GroupOf(int number) {
    return {{x + number, kStride},
            {weights + number, kStride},
            {codes + number, kStride},
            {restored + number, kStride}};
  }
};

// The tile has `count` elements from `first` on, and then zeros.
__device__ void LoadTile(const QuantizeOp& op, const BlockCodec& codec, int64_t first, int count,
                         Tile& tile) {
  const Source& source = op.source;
  for (int i = static_cast<int>(threadIdx.x); i < kTileGroups * codec.group; i += kTileGroups) {
    float x = 0, weight = 1;
    if (i < count) {
      const int64_t column = (first + i) % source.layout.cols;
      x = LoadFloats<1>(source.data, source.dtype, first + i).at[0];
      if (source.factors.forward != nullptr) x *= __ldg(source.factors.forward + column);
      if (op.importance != nullptr) weight = __ldg(op.importance + column);
    }
    tile.x[Tile::At(codec, i)] = x;
    tile.weights[Tile::At(codec, i)] = weight;
  }
}

// As scalar::Quantize, with a block's groups side by side.
__device__ void EncodeTile(const BlockCodec& codec, bool has_importance, Tile& tile) {
  const auto own = static_cast<int>(threadIdx.x);
  const int first_of_block = own - own % codec.groups();
  const Work group = tile.GroupOf(own);
  scalar::Stored floats{}, stored{};
  if (!has_importance && codec.has_plain_rounding()) {
    stored = RoundPlainly(codec, group);
  } else {
    tile.squares[own] = SumOfSquares(group.x, codec.group);
    __syncthreads();
    Weigh(codec, group, {tile.squares + first_of_block});
    stored = scalar::WithEncoder(codec, [&](const auto& encoder) {
      const scalar::Line line = encoder.FitLine(group.x, group.weights);
      tile.scales[own] = line.scale;
      tile.offsets[own] = line.offset;
      __syncthreads();
      floats = encoder.FloatsFor({tile.scales + first_of_block}, {tile.offsets + first_of_block});
      return encoder.Encode(group, line, floats);
    });
  }
  if (codec.groups() == 1) floats = stored;
  tile.s[own] = stored.scale;
  tile.t[own] = stored.offset;
  tile.d[own] = floats.scale;
  tile.m[own] = floats.offset;
}

// Leaves the codes in `tile.weights`, in the order of the elements.
__device__ void StoreValues(const QuantizeOp& op, const BlockCodec& codec, int64_t first, int count,
                            Tile& tile, ErrorSums& sums) {
  const Source& source = op.source;
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kTileGroups) {
    const int64_t index = first + i;
    Pack<float, 1> restored =
        Scaled(Pack<float, 1>{{tile.restored[Tile::At(codec, i)]}}, source.factors.inverse,
               /*per_row=*/false, PlaceOf(index, source.layout.cols));
    if (op.emulated != nullptr) restored = StoreFloats(restored, op.emulated, source.dtype, index);
    AddPack(LoadFloats<1>(source.data, source.dtype, index), restored, source.dtype, index, sums);
    tile.weights[i] = tile.codes[Tile::At(codec, i)];
  }
}

__device__ void StoreBlocks(const BlockCodec& codec, int blocks, Tile& tile, uint8_t* bytes) {
  for (int i = static_cast<int>(threadIdx.x); i < blocks * codec.bytes; i += kTileGroups) {
    const int group = i / codec.bytes * codec.groups();
    const Choice choice{{tile.d[group], tile.m[group]},
                        {tile.weights + group * codec.group},
                        {tile.s + group},
                        {tile.t + group}};
    bytes[i] = ByteOf(codec, choice, i % codec.bytes);
  }
}

__global__ void __launch_bounds__(kTileGroups)
    EncodeBlocksKernel(const __grid_constant__ QuantizeOp op,
                       const __grid_constant__ BlockCodec codec, ErrorSums* partials) {
  __shared__ Tile tile;
  const int64_t elements = op.source.layout.rows * op.source.layout.cols;
  const int64_t size = int64_t{kTileGroups} * codec.group;
  ErrorSums sums;
  for (int64_t first = blockIdx.x * size; first < elements; first += gridDim.x * size) {
    const auto count = static_cast<int>(elements - first < size ? elements - first : size);
    LoadTile(op, codec, first, count, tile);
    __syncthreads();
    EncodeTile(codec, op.importance != nullptr, tile);
    __syncthreads();
    StoreValues(op, codec, first, count, tile, sums);
    __syncthreads();
    if (op.codes != nullptr) {
      StoreBlocks(codec, count / codec.values, tile,
                  static_cast<uint8_t*>(op.codes) + first / codec.values * codec.bytes);
    }
    __syncthreads();
  }
  StoreBlockSums(sums, partials);
}

// What a thread of the next kernel keeps in scratch memory: a Work's arrays, s and t.
constexpr int kColumnFloats = 6 * kMaxBlockValues + 2 * kMaxBlockGroups;
constexpr int64_t kMaxColumnWarps = kScratchBytes / (int64_t{4} * kColumnFloats * kWarp);

// A thread takes a row's block, since each group waits for the errors of the one before.
__global__ void __launch_bounds__(kWarp)
    EncodeColumnsKernel(const __grid_constant__ EncodeColumnsOp op,
                        const __grid_constant__ BlockCodec codec, float* scratch) {
  const ColumnRun& run = op.columns;
  const Values own{scratch + int64_t{blockIdx.x} * kColumnFloats * kWarp + Lane(), kWarp};
  const auto array = [&](int number) { return own + number * codec.values; };
  const Work block{
      array(0), array(1), array(2), array(3), run.unit_upper.data, run.unit_upper.stride,
      array(4), array(5)};
  for (int64_t row = GridThread(); row < run.rows; row += GridThreads()) {
    for (int i = 0; i < codec.values; ++i) {
      block.x[i] = run.weights[i * run.rows + row];
      block.weights[i] = run.diagonal[i];
      block.compensation[i] =
          run.compensation != nullptr ? run.compensation[i * run.rows + row] : 0;
    }
    const Choice choice =
        QuantizeCompensated(codec, op.channels, block, array(6), array(6) + codec.groups());
    for (int i = 0; i < codec.values; ++i)
      op.errors[i * run.rows + row] = block.x[i] - block.restored[i];
    std::byte* bytes = op.blocks + row * op.row_bytes + op.channels[0] / codec.values * codec.bytes;
    for (int i = 0; i < codec.bytes; ++i) bytes[i] = std::byte{ByteOf(codec, choice, i)};
  }
}

// That integer of a block, as it is stored.
__device__ uint8_t IntegerOf(const BlockCodec& codec, const uint8_t* block, BlockField::Part part,
                             int index) {
  int integer = 0;
  for (const BlockField& field : codec.fields) {
    if (field.part != part || index < field.first || index >= codec.EndOf(field)) continue;
    const int in_field = index - field.first, in_a_byte = (8 - field.shift) / field.bits;
    const int layer = in_field / field.run;
    const int byte = block[field.byte + layer / in_a_byte * field.run + in_field % field.run];
    const int shift = field.shift + layer % in_a_byte * field.bits;
    integer |= (byte >> shift & ((1 << field.bits) - 1)) << field.low_bit;
  }
  return static_cast<uint8_t>(integer);
}

__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    DecodeBlocksKernel(const __grid_constant__ DequantizeOp op,
                       const __grid_constant__ BlockCodec codec, ErrorSums* partials) {
  ErrorSums sums;
  for (int64_t index = GridThread(); index < op.layout.rows * op.layout.cols;
       index += GridThreads()) {
    const Place in_blocks = PlaceOf(index, codec.values);
    const uint8_t* block = static_cast<const uint8_t*>(op.codes) + in_blocks.row * codec.bytes;
    const auto i = static_cast<int>(in_blocks.col);
    const BlockCodec::Line line =
        codec.LineOf(block, IntegerOf(codec, block, BlockField::kScales, i / codec.group),
                     IntegerOf(codec, block, BlockField::kOffsets, i / codec.group));
    const Pack<float, 1> value = Scaled(
        Pack<float, 1>{{codec.ValueOf(IntegerOf(codec, block, BlockField::kCodes, i), line)}},
        op.factors.inverse, /*per_row=*/false, PlaceOf(index, op.layout.cols));
    const float stored = StoreFloats(value, op.values, op.dtype, index).at[0];
    if (!IsFinite(stored) && index < sums.first_bad_output) sums.first_bad_output = index;
  }
  StoreBlockSums(sums, partials);
}

}  // namespace

void EncodeBlocks(const QuantizeOp& op, Launcher& launcher) {
  const BlockCodec& codec = *op.grid.codec;
  const int64_t groups = op.source.layout.rows * op.source.layout.cols / codec.group;
  StartWithSums(launcher,
                launcher.Fit(EncodeBlocksKernel, CeilDiv(groups, kTileGroups), kTileGroups),
                /*add=*/false, op.sums, EncodeBlocksKernel, op, codec);
}

void DecodeBlocks(const DequantizeOp& op, Launcher& launcher) {
  RunWithSums(launcher, op.layout.rows * op.layout.cols, /*add=*/false, op.sums, DecodeBlocksKernel,
              op, *op.grid.codec);
}

cudaError_t Launch(const EncodeColumnsOp& op, const Queue& queue) {
  Launcher launcher(queue);
  const int64_t warps = std::min(CeilDiv(op.columns.rows, kWarp), kMaxColumnWarps);
  const cudaLaunchConfig_t config = launcher.Fit(EncodeColumnsKernel, warps, kWarp);
  auto* scratch = launcher.Scratch<float>(int64_t{config.gridDim.x} * kWarp * kColumnFloats);
  launcher.Start(config, EncodeColumnsKernel, op, *op.grid.codec, scratch);
  return launcher.error();
}

}  // namespace quantd::kernels::cuda
