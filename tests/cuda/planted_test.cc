// Faults that the emulator must catch, each beside its correct twin.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

extern __shared__ uint4 dynamic_shared[];  // NOLINT(readability-redundant-declaration)

namespace quantd::testing {
namespace {

constexpr int kCells = 64;

class PlantedFaultTest : public ::testing::Test {
 protected:
  PlantedFaultTest() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const cudaMemPoolProps properties{};
    cudaMemPoolCreate(&pool_, &properties);
    cudaStreamCreateWithFlags(&stream_, 0);
    cudaStreamCreateWithFlags(&other_, 0);
    cudaHostAlloc(reinterpret_cast<void**>(&host_), sizeof(int) * kCells, 0);
    cudaMallocFromPoolAsync(reinterpret_cast<void**>(&device_), sizeof(int) * kCells, pool_,
                            stream_);
    std::iota(host_, host_ + kCells, 0);
    cudaMemcpyAsync(device_, host_, sizeof(int) * kCells, cudaMemcpyHostToDevice, stream_);
    cudaStreamSynchronize(stream_);
  }

  void TearDown() override {
    cudaFreeAsync(device_, stream_);
    cudaStreamDestroy(stream_);
    cudaStreamDestroy(other_);
    cudaFreeHost(host_);
    cudaMemPoolDestroy(pool_);
  }

  // Runs one thread block with a thread for each cell, and returns the cells.
  std::vector<int> Cells(void (*kernel)(int*, bool), bool faulty, cudaStream_t copy_on = nullptr,
                         bool wait = true) {
    const cudaLaunchConfig_t config{1, kCells, sizeof(uint4) * kCells, stream_, nullptr, 0};
    EXPECT_EQ(cudaLaunchKernelEx(&config, kernel, device_, faulty), cudaSuccess);
    copy_on = copy_on != nullptr ? copy_on : stream_;
    cudaMemcpyAsync(host_, device_, sizeof(int) * kCells, cudaMemcpyDeviceToHost, copy_on);
    if (wait) cudaStreamSynchronize(copy_on);
    return {host_, host_ + kCells};
  }

  cudaMemPool_t pool_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaStream_t other_ = nullptr;
  int* host_ = nullptr;
  int* device_ = nullptr;
};

__global__ void Reverse(int* cells, bool without_barrier) {
  dynamic_shared[threadIdx.x].x = cells[threadIdx.x];
  if (!without_barrier) __syncthreads();
  cells[threadIdx.x] = static_cast<int>(dynamic_shared[kCells - 1 - threadIdx.x].x);
}

__global__ void Meet(int* /*cells*/, bool only_some) {
  if (!only_some || threadIdx.x < 40) __syncthreads();
}

__global__ void Swap(int* cells, bool only_some) {
  if (!only_some || threadIdx.x < 40)
    cells[threadIdx.x] = __shfl_xor_sync(~0U, cells[threadIdx.x], 1);
}

__global__ void LoadWide(int* cells, bool misaligned) {
  if (threadIdx.x == 0)
    cells[0] = static_cast<int>(__ldg(reinterpret_cast<uint4*>(cells + (misaligned ? 1 : 4))).x);
}

__global__ void LoadLast(int* cells, bool beyond) {
  if (threadIdx.x == 0) cells[0] = __ldg(cells + kCells - (beyond ? 0 : 1));
}

TEST_F(PlantedFaultTest, AMissingBarrier) {
  std::vector<int> reversed(kCells);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  EXPECT_EQ(Cells(Reverse, false), reversed);
#ifdef __SANITIZE_THREAD__
  EXPECT_DEATH(Cells(Reverse, true), "data race");
#else
  std::iota(reversed.begin(), reversed.end(), 0);
  EXPECT_NE(Cells(Reverse, true), reversed);
#endif
}

TEST_F(PlantedFaultTest, Divergence) {
  EXPECT_EQ(Cells(Meet, false)[1], 1);
  EXPECT_DEATH(Cells(Meet, true), "divergent __syncthreads");
  EXPECT_EQ(Cells(Swap, false)[62], 63);
  EXPECT_DEATH(Cells(Swap, true), "divergent shuffle");
}

TEST_F(PlantedFaultTest, BadLoads) {
  EXPECT_EQ(Cells(LoadWide, false)[0], 4);
  EXPECT_DEATH(Cells(LoadWide, true), "misaligned");
  EXPECT_EQ(Cells(LoadLast, false)[0], kCells - 1);
  EXPECT_DEATH(Cells(LoadLast, true), "outside the GPU's live memory");
}

TEST_F(PlantedFaultTest, ResultsReadWithoutWaiting) {
  EXPECT_EQ(Cells(LoadLast, false, nullptr, /*wait=*/false)[0], 0);
  cudaStreamSynchronize(stream_);
  EXPECT_EQ(host_[0], kCells - 1);
}

TEST_F(PlantedFaultTest, ACopyOnAStreamThatDoesNotFollowTheKernels) {
  const char* order = std::getenv("SIMT_ORDER");
  if (order != nullptr && std::string(order) != "forward") GTEST_SKIP() << "streams may run ahead";
  EXPECT_EQ(Cells(LoadLast, false, other_)[0], 0);
}

#ifdef __SANITIZE_ADDRESS__
__global__ void StoreShifted(int* cells, bool beyond) { cells[threadIdx.x + (beyond ? 1 : 0)] = 7; }

TEST_F(PlantedFaultTest, OverrunsAndHostReads) {
  EXPECT_EQ(Cells(StoreShifted, false)[0], 7);
  EXPECT_DEATH(Cells(StoreShifted, true), "heap-buffer-overflow");
  EXPECT_DEATH(host_[0] = *static_cast<volatile int*>(device_), "use-after-poison");
}
#endif

#ifdef __SANITIZE_THREAD__
__global__ void Largest(int* cells, bool without_atomic) {
  const int own = 100 + static_cast<int>(threadIdx.x);
  if (!without_atomic) atomicMax(cells, own);
  if (without_atomic && own > cells[0]) cells[0] = own;
}

TEST_F(PlantedFaultTest, APlainUpdateInPlaceOfAnAtomic) {
  // The fault goes first: once the cell holds the largest value, no thread writes it.
  EXPECT_DEATH(Cells(Largest, true), "data race");
  EXPECT_EQ(Cells(Largest, false)[0], 163);
}
#endif

}  // namespace
}  // namespace quantd::testing
