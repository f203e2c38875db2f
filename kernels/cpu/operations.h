// The backend's operations, cut into patches for threads and SIMD kernels.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/fitting/ops.h"
#include "kernels/ops.h"

namespace quantd::kernels::cpu {

// In operations.cc.
void Execute(const RangeOp& op, ThreadPool& pool);
void Execute(const MomentsOp& op, ThreadPool& pool);
void Execute(const HistogramOp& op, ThreadPool& pool);
void Execute(const QuantizeOp& op, ThreadPool& pool);
void Execute(const DequantizeOp& op, ThreadPool& pool);
void Execute(const AdjustOp& op, ThreadPool& pool);

// In block_codecs.cc: the forms of those two for a grid with a codec, and GPTQ for one.
void EncodeBlocks(const QuantizeOp& op, ThreadPool& pool);
void DecodeBlocks(const DequantizeOp& op, ThreadPool& pool);
void Execute(const EncodeColumnsOp& op, ThreadPool& pool);

// In algebra.cc.
void Execute(const GemmOp& op, ThreadPool& pool);
void Execute(const CholeskyOp& op, ThreadPool& pool);

// In matrices.cc.
void Execute(const GatherOp& op, ThreadPool& pool);
void Execute(const DifferenceOp& op, ThreadPool& pool);
void Execute(const DotOp& op, ThreadPool& pool);
void Execute(const AddRowsOp& op, ThreadPool& pool);
void Execute(const GramRowsOp& op, ThreadPool& pool);
void Execute(const HessianOp& op, ThreadPool& pool);
void Execute(const UnitFactorOp& op, ThreadPool& pool);

// In columns.cc.
void Execute(const ScalesOp& op, ThreadPool& pool);
void Execute(const RoundColumnsOp& op, ThreadPool& pool);
void Execute(const SearchScalesOp& op, ThreadPool& pool);

}  // namespace quantd::kernels::cpu
