// Chooses a kernel for a product.
#pragma once

#include "prelude.h"

JQ_BEGIN(JQ_FEATURES)

// Each builds on those before it.
#include "arithmetic.h"
#include "rotation.h"
#include "byte_rounding.h"
#include "activations.h"
#include "span_sums.h"
#include "stream.h"
#include "kernel.h"
#include "gemv.h"
#include "weighted_sum.h"
#include "strips.h"
#include "tile.h"
#include "gemm.h"
#include "bfloat16_strips.h"
#include "bfloat16_gemm.h"
#include "kernel_of.h"

namespace jaxquant::JQ_ISA {

template <class Strips, int Steps>
__attribute__((noinline)) void Multiply(const Problem& p, const Kernel<Steps>& kernel,
                                        const Workers& workers) {
#ifdef __x86_64__
  if constexpr (Steps == kChunk) {
    if (p.unit != Bfloat16Unit::kNone) return RoundedGemm<Strips>(p, kernel, workers);
  }
#endif
  std::vector<Segment> thin, blocks;
  for (const Segment& segment : p.segments) {
    if (segment.rows <= kernel.gemv_rows && !p.transposed) {
      thin.push_back(segment);
    } else {
      AddBlocks(segment, kMostRows, kernel.tile_rows, blocks);
    }
  }
  if (thin.empty() && p.rows >= kMostRows * kTasksPerWorker * workers.count * 2) {
    return GemmByBlock<Strips>(p, kernel, blocks, workers);
  }
  const Activations<Steps> x(p, kernel.order, kernel.levels, 0, p.rows, workers);
  if (!thin.empty()) Gemv(p, kernel, thin, x, workers);
  ForEachTask(p, blocks, kMostColumns, workers,
              [&](const Segment& block, auto column, auto columns) {
                GemmTask<Strips>(p, kernel, x, block, column, columns);
              });
}

template <class Arithmetic, class Codes>
void Run(const Problem& p, const Workers& workers) {
  const KernelOf<Arithmetic, Codes> kernel(p.w);
  if constexpr (!Arithmetic::kInteger) {
    if (p.transposed && AreWeightedSums(p)) return WeightedSums(p, kernel, workers);
    if (p.transposed) return Multiply<DepthStrips>(p, kernel, workers);
  }
  Multiply<ChannelStrips<Arithmetic::kChunkSteps>>(p, kernel, workers);
}

template <class Codes>
void RunInFloats(const Problem& p, const Workers& workers) {
#ifdef JQ_FLOATS_FROM
  JQ_FLOATS_FROM::Matmul(p, workers);
#else
  if constexpr (!Codes::kNeedsChunkBefore) {
    if (p.w.parts() == 2) return Run<FloatArithmetic, HalfChunkGroups<Codes>>(p, workers);
  }
  Run<FloatArithmetic, Codes>(p, workers);
#endif
}

template <class Codes>
void RunInIntegers(const Problem& p, const Workers& workers) {
  if constexpr (!Codes::kNeedsChunkBefore) {
    using Halves = HalfChunkGroups<Codes>;
    if (p.w.parts() == 2) return Run<Int8Arithmetic<Halves>, Halves>(p, workers);
  }
  Run<Int8Arithmetic<Codes>, Codes>(p, workers);
}

template <class Codes>
void RunEitherWay(const Problem& p, const Workers& workers) {
  p.int8 ? RunInIntegers<Codes>(p, workers) : RunInFloats<Codes>(p, workers);
}

inline void RunTrellis(const Problem& p, const Workers& workers) {
  WithConstant<4>(p.w.bits - 1, [&](auto less_one) JQ_LAMBDA {
    constexpr int kBits = decltype(less_one)::value + 1;
#if defined(__x86_64__) && JQ_HAS_DOTS
    if (p.int8 && kPermutesBytes) return RunInIntegers<WholeTableTrellisCodes<kBits>>(p, workers);
#endif
    RunEitherWay<TrellisCodes<kBits>>(p, workers);
  });
}

inline void RunTable(const Problem& p, const Workers& workers) {
#if !JQ_HAS_DOTS  // Then smaller levels multiply faster.
  if (p.int8 && TableCodes<16>::Fits(p.w.table)) return RunInIntegers<TableCodes<16>>(p, workers);
  if (p.int8 && TableCodes<64>::Fits(p.w.table)) return RunInIntegers<TableCodes<64>>(p, workers);
#endif
  RunEitherWay<TableCodes<128>>(p, workers);
}

}  // namespace jaxquant::JQ_ISA

JQ_END

void jaxquant::JQ_ISA::Matmul(const Problem& p, const Workers& workers) {
#if defined(JQ_FLOATS_FROM)
  if (p.w.is_bfloat16()) return JQ_FLOATS_FROM::Matmul(p, workers);
#elif defined(__x86_64__)
  if (p.w.is_bfloat16()) return RoundedGemm<Bfloat16Strips>(p, p.transposed, workers);
#endif
  if (p.w.is_trellis) return RunTrellis(p, workers);
  if (p.w.table) return RunTable(p, workers);
  if (p.w.exponent_bits == 4) return RunInFloats<Float8Codes<4>>(p, workers);
  if (p.w.exponent_bits == 5) return RunInFloats<Float8Codes<5>>(p, workers);
  switch (p.w.bits) {
    case 2:
      return RunEitherWay<PlaneCodes<2>>(p, workers);
    case 3:
      return RunEitherWay<PlaneCodes<3>>(p, workers);
    case 4:
      return RunEitherWay<Int4Codes>(p, workers);
    case 5:
      return RunEitherWay<PlaneCodes<5>>(p, workers);
    case 6:
      return RunEitherWay<PlaneCodes<6>>(p, workers);
    case 7:
      return RunEitherWay<PlaneCodes<7>>(p, workers);
    default:
      return RunEitherWay<Int8Codes>(p, workers);
  }
}

#if defined(__x86_64__) && !JQ_HAS_DOTS
bool jaxquant::JQ_ISA::PassesTrial(Bfloat16Unit unit) { return MultipliesExactly(unit); }
#endif
