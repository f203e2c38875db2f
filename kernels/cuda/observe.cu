// Ranges and moments. Ranges are taken over OrderKeys, which keep NaN, and are
// merged with atomics, whose order cannot matter. Moments use no atomics.
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/packs.cuh"

namespace quantd::kernels::cuda {
namespace {

constexpr int kLoadsInFlight = 4;   // For each thread.
constexpr int kPacksPerPiece = 16;  // Of a long run, for each lane.

struct KeyRange {
  int32_t low = INT32_MAX;
  int32_t high = INT32_MIN;

  __device__ void Cover(int32_t other_low, int32_t other_high) {
    low = other_low < low ? other_low : low;
    high = other_high > high ? other_high : high;
  }
  __device__ void Cover(float x) {
    const int32_t key = OrderKey(BitsAs<int32_t>(x));
    Cover(key, key);
  }
};

// The bits of non-negative floats order as signed integers, and those of negative
// ones as unsigned integers in reverse.
__device__ void MergeRange(KeyRange range, float* min, float* max) {
  const auto bits_of = [](int32_t key) { return key == -1 ? 0 : OrderKey(key); };  // -1 is -0.
  const int32_t low = bits_of(range.low);
  const int32_t high = bits_of(range.high);
  if (low >= 0) {
    atomicMin(reinterpret_cast<int32_t*>(min), low);
  } else {
    atomicMax(reinterpret_cast<uint32_t*>(min), static_cast<uint32_t>(low));
  }
  if (high >= 0) {
    atomicMax(reinterpret_cast<int32_t*>(max), high);
  } else {
    atomicMin(reinterpret_cast<uint32_t*>(max), static_cast<uint32_t>(high));
  }
}

// Row `member` of those whose BlockRow is `block_row`.
__device__ int64_t RowOf(const BlockLayout& layout, int64_t block_row, int64_t member) {
  if (layout.block_rows == 1) return member;
  int64_t row = 0;
  int64_t stride = 1;
  for (int axis = 0; axis < layout.row_axes; ++axis) {
    const int64_t block = layout.axis_block[axis];
    const int64_t blocks = layout.axis_size[axis] / block;
    row += (block_row % blocks * block + member % block) * stride;
    block_row /= blocks;
    member /= block;
    stride *= layout.axis_size[axis];
  }
  return row;
}

// Loads the packs at kLoadsInFlight places before using any, and passes each to `use`.
template <int kWidth, class Where, class Use>
__device__ void ForPacks(const Source& source, const Where& where, const Use& use) {
  Place places[kLoadsInFlight];
  Raw raws[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    places[i] = where(i);
    raws[i] = LoadRaw<kWidth>(source.data, BitsOf(source.dtype),
                              places[i].row * source.layout.cols + places[i].col);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    use(Scaled(ToFloats<kWidth>(raws[i], source.dtype), source.factors.forward,
               source.factors.per_row, places[i]));
  }
}

// For blocks one column wide. A warp spans a tile of columns, and a thread
// block's warps take turns down one of `parts` shares of the rows.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    ColumnRangeKernel(const __grid_constant__ RangeOp op, int64_t parts) {
  constexpr int kTile = kWarp * kWidth;
  __shared__ int32_t lows[kWarps][kTile];
  __shared__ int32_t highs[kWarps][kTile];
  const BlockLayout& layout = op.source.layout;
  const int64_t tiles = CeilDiv(layout.cols, kTile);
  const int64_t height = layout.rows / layout.block_rows;
  const int64_t stride = parts * kWarps;
  for (int64_t item = blockIdx.x; item < layout.block_rows * parts * tiles; item += gridDim.x) {
    const int64_t block_row = item / tiles / parts;
    const int64_t first_col = item % tiles * kTile;
    const int64_t col = first_col + Lane() * kWidth;
    KeyRange ranges[kWidth];
    for (int64_t member = item / tiles % parts * kWarps + Warp();
         member < height && col < layout.cols; member += kLoadsInFlight * stride) {
      // Past the end a row is read again, which a range does not mind.
      const auto where = [&](int i) {
        return Place{
            RowOf(layout, block_row, member + i * stride < height ? member + i * stride : member),
            col};
      };
      ForPacks<kWidth>(op.source, where, [&](const Pack<float, kWidth>& x) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) ranges[i].Cover(x.at[i]);
      });
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      lows[Warp()][Lane() * kWidth + i] = ranges[i].low;
      highs[Warp()][Lane() * kWidth + i] = ranges[i].high;
    }
    __syncthreads();
    if (threadIdx.x < kTile && first_col + threadIdx.x < layout.cols) {
      KeyRange range;
      for (int warp = 0; warp < kWarps; ++warp)
        range.Cover(lows[warp][threadIdx.x], highs[warp][threadIdx.x]);
      const int64_t block = block_row * layout.cols + first_col + threadIdx.x;
      MergeRange(range, op.min + block, op.max + block);
    }
    __syncthreads();
  }
}

// For wider blocks. A group of `lanes` takes one of the `pieces` of a run.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    RunRangeKernel(const __grid_constant__ RangeOp op, int lanes, int64_t pieces) {
  const BlockLayout& layout = op.source.layout;
  const int64_t packs = layout.block_cols / kWidth;
  const int64_t threads = layout.rows * layout.blocks_per_row() * pieces * lanes;
  // Whole warps go round, since they shuffle.
  for (int64_t thread = GridThread(); thread - Lane() < threads; thread += GridThreads()) {
    const int64_t item = thread / lanes;
    const Place run = PlaceOf(item / pieces * layout.block_cols, layout.cols);
    const int64_t first = item % pieces * lanes * kPacksPerPiece;
    const int64_t end =
        packs - first < lanes * kPacksPerPiece ? packs : first + lanes * kPacksPerPiece;
    KeyRange range;
    for (int64_t pack = first + thread % lanes; pack < end && thread < threads;
         pack += kLoadsInFlight * lanes) {
      const auto where = [&](int i) {
        return Place{run.row,
                     run.col + (pack + i * lanes < end ? pack + i * lanes : pack) * kWidth};
      };
      ForPacks<kWidth>(op.source, where, [&](const Pack<float, kWidth>& x) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) range.Cover(x.at[i]);
      });
    }
    range.low = ReduceLanes(range.low, lanes, [](int32_t a, int32_t b) { return a < b ? a : b; });
    range.high = ReduceLanes(range.high, lanes, [](int32_t a, int32_t b) { return a > b ? a : b; });
    if (thread < threads && thread % lanes == 0) {
      const int64_t block = BlockAt(layout, run);
      MergeRange(range, op.min + block, op.max + block);
    }
  }
}

template <int kWidth>
void LaunchRange(const RangeOp& op, Launcher& launcher) {
  const BlockLayout& layout = op.source.layout;
  if (layout.block_cols == 1) {
    const int64_t tiles = layout.block_rows * CeilDiv(layout.cols, kWarp * kWidth);
    const int64_t most_parts = CeilDiv(layout.rows / layout.block_rows, kWarps * kLoadsInFlight);
    const cudaLaunchConfig_t config = launcher.Fit(ColumnRangeKernel<kWidth>, tiles * most_parts);
    return launcher.Start(config, ColumnRangeKernel<kWidth>, op,
                          std::max<int64_t>(1, config.gridDim.x / tiles));
  }
  const int64_t packs = layout.block_cols / kWidth;
  int lanes = 1;
  while (lanes < kWarp && lanes * kLoadsInFlight < packs) lanes *= 2;
  const int64_t pieces = CeilDiv(packs, lanes * kPacksPerPiece);
  launcher.Run(RunRangeKernel<kWidth>, layout.rows * layout.blocks_per_row() * pieces * lanes, op,
               lanes, pieces);
}

// Partials are [parts][2][channels]: sums, then sums of squares.
__device__ void StoreMoments(double sum, double squares, int64_t part, int64_t channel,
                             int64_t channels, double* partials) {
  partials[2 * part * channels + channel] = sum;
  partials[(2 * part + 1) * channels + channel] = squares;
}

// For channels on the last axis: a thread takes a pack of them down one share of the rows.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    ColumnMomentsKernel(const __grid_constant__ MomentsOp op, int64_t parts, double* partials) {
  for (int64_t item = GridThread(); item < parts * op.channels / kWidth; item += GridThreads()) {
    const auto [part, channel] = PlaceOf(item * kWidth, op.channels);
    double sums[kWidth] = {};
    double squares[kWidth] = {};
#pragma unroll 4
    for (int64_t row = part; row < op.outer; row += parts) {
      const auto x = LoadFloats<kWidth>(op.data, op.dtype, row * op.channels + channel);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[i] += x.at[i];
        squares[i] += static_cast<double>(x.at[i]) * x.at[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      StoreMoments(sums[i], squares[i], part, channel + i, op.channels, partials);
  }
}

// For other axes: a warp takes one share of a channel's runs.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    RunMomentsKernel(const __grid_constant__ MomentsOp op, int64_t parts, double* partials) {
  for (int64_t item = GridThread() / kWarp; item < parts * op.channels;
       item += GridThreads() / kWarp) {
    const auto [part, channel] = PlaceOf(item, op.channels);
    double sum = 0;
    double squares = 0;
    for (int64_t outer = part; outer < op.outer; outer += parts) {
      for (int64_t inner = Lane() * kWidth; inner < op.inner; inner += kWarp * kWidth) {
        const auto x = LoadFloats<kWidth>(op.data, op.dtype,
                                          (outer * op.channels + channel) * op.inner + inner);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          sum += x.at[i];
          squares += static_cast<double>(x.at[i]) * x.at[i];
        }
      }
    }
    const auto add = [](double a, double b) { return a + b; };
    sum = ReduceLanes(sum, kWarp, add);
    squares = ReduceLanes(squares, kWarp, add);
    if (Lane() == 0) StoreMoments(sum, squares, part, channel, op.channels, partials);
  }
}

__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    AddMomentsKernel(const __grid_constant__ MomentsOp op, int64_t parts, const double* partials) {
  for (int64_t item = GridThread(); item < 2 * op.channels; item += GridThreads()) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += partials[2 * part * op.channels + item];
    (item < op.channels ? op.sum[item] : op.sum_squares[item - op.channels]) += total;
  }
}

template <int kWidth>
void LaunchMoments(const MomentsOp& op, Launcher& launcher) {
  constexpr int64_t kMaxParts = 256;
  const int64_t threads_per_part = op.inner == 1 ? op.channels / kWidth : op.channels * kWarp;
  const int64_t busy = int64_t{launcher.queue().multiprocessors} * 2 * kThreads;
  const int64_t parts =
      std::clamp<int64_t>(busy / threads_per_part, 1, std::min(op.outer, kMaxParts));
  auto* partials = launcher.Scratch<double>(2 * parts * op.channels);
  launcher.Run(op.inner == 1 ? ColumnMomentsKernel<kWidth> : RunMomentsKernel<kWidth>,
               parts * threads_per_part, op, parts, partials);
  launcher.Run(AddMomentsKernel, 2 * op.channels, op, parts, partials);
}

}  // namespace

cudaError_t Launch(const RangeOp& op, const Queue& queue) {
  Launcher launcher(queue);
  const Source& source = op.source;
  const bool wide =
      FitsWidePacks(source.layout) && IsAligned(source.data) && IsAligned(source.factors);
  wide ? LaunchRange<kWide>(op, launcher) : LaunchRange<1>(op, launcher);
  return launcher.error();
}

cudaError_t Launch(const MomentsOp& op, const Queue& queue) {
  Launcher launcher(queue);
  const bool wide = (op.inner == 1 ? op.channels : op.inner) % kWide == 0 && IsAligned(op.data);
  wide ? LaunchMoments<kWide>(op, launcher) : LaunchMoments<1>(op, launcher);
  return launcher.error();
}

}  // namespace quantd::kernels::cuda
