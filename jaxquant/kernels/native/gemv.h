// The kernel for few rows. It streams the codes once, and decodes them in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// How far the prefetching runs ahead of the products: a panel, or more if panels are small.
JQ_INLINE int64_t PrefetchDistance(int64_t stride) {
  return std::max<int64_t>(kLanes * stride, 8 << 10);
}

// The sums of `Rows` rows of eight channels, over one span or both halves of one chunk.
template <class Arithmetic, int Rows, class Codes>
class SpanSums {
 public:
  // `steps` are the chunk's activations, and `groups` its scales.
  JQ_INLINE void AddChunk(const Codes& codes, const uint8_t* chunk, int64_t stride,
                          const float* groups, const int32_t* steps) {
    [[maybe_unused]] Ints narrow[kParts][Rows] = {};
    int turns[kParts] = {};
    const auto accumulate = [&](int step, Ints w) JQ_LAMBDA {
      const int part = step * kParts / Arithmetic::kChunkSteps, turn = turns[part]++;
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        const Ints x = SplatInt(steps[r * kBlockSteps + step]);
        Sum& sum = sums_[part][r][turn % kChains];
        if constexpr (kRun) {
          Ints& run = narrow[part][r];
          run = turn % kRun ? Arithmetic::Accumulate(run, w, x) : Arithmetic::Start(w, x);
          if (turn % kRun == kRun - 1) sum = Arithmetic::Widen(sum, run);
        } else {
          sum = Arithmetic::Accumulate(sum, w, x);
        }
      });
    };
    if constexpr (kScaleLast) {
      codes.ForEachFloat(chunk, stride,
                         [&](int k, Floats w) JQ_LAMBDA { accumulate(k, AsInts(w)); });
    } else {
      Arithmetic::ForEachStep(codes, chunk, stride, groups, accumulate);
    }
  }

  JQ_INLINE void AddTo(Floats (&total)[Rows], const float* groups, const Span* spans,
                       int64_t span_stride) const {
    Unroll<kParts * Rows>([&](auto i) JQ_LAMBDA {
      const int part = i / Rows, r = i % Rows;
      const float* group = groups + part * kGroupFloats;
      Sum sum = sums_[part][r][0];
      Unroll<kChains - 1>([&](auto chain) JQ_LAMBDA { sum = Add(sum, sums_[part][r][chain + 1]); });
      if constexpr (Arithmetic::kInteger) {
        total[r] = AddSpan(total[r], sum, group, spans[part * span_stride + r]);
      } else {
        total[r] = kScaleLast ? MulAdd(sum, Load(group), total[r]) : Add(sum, total[r]);
      }
    });
  }

 private:
  using Sum = typename Arithmetic::Sum;
  static constexpr int kParts = Codes::kParts, kRun = Arithmetic::kNarrowSteps;
  static constexpr int kChains = CeilDiv(Arithmetic::kLatency, Rows* kParts);
  // With no bias, the scale can wait for the end of the group.
  static constexpr bool kScaleLast = !Arithmetic::kInteger && !Codes::kHasBias;

  Sum sums_[kParts][Rows][kChains] = {};
};

// Computes `Rows` rows of eight channels.
template <class Arithmetic, int Rows, class Codes>
void GemvPanel(const Codes& codes, const uint8_t* chunk, int64_t stride, const float* groups,
               const Activations<Arithmetic::kChunkSteps>& x, int64_t row, Floats* results) {
  constexpr int kParts = Codes::kParts;
  constexpr int64_t kPanelChunkBytes = kLanes * Codes::kChunkBytes;
  const int64_t span_chunks = kParts == 1 ? x.span_chunks : 1;
  const int64_t group_spans = kParts == 1 ? x.group_spans : 1;
  const int64_t span_stride = Arithmetic::kInteger ? x.span_stride() : 0;
  const Span* spans = Arithmetic::kInteger ? x.Spans(row, 0) : nullptr;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(chunk) + PrefetchDistance(stride);
  Floats total[Rows] = {};
  for (int64_t first = 0, spans_left = group_spans; first < x.chunks; first += x.kBlockChunks) {
    const int32_t* steps = x.Steps(row, first);
    for (int64_t left = std::min(x.kBlockChunks, x.chunks - first); left > 0; left -= span_chunks) {
      SpanSums<Arithmetic, Rows, Codes> sums;
      int64_t count = std::min(left, span_chunks);
      do {
        // Eight short rows defeat the hardware prefetcher, so fetch a later panel, in order. It
        // goes to L2, which has more requests in flight than L1.
        Unroll<CeilDiv(kPanelChunkBytes, kCacheLine)>([&](auto line) JQ_LAMBDA {
          Prefetch</*Locality=*/2>(nullptr, ahead + line * kCacheLine);
        });
        sums.AddChunk(codes, chunk, stride, groups, steps);
        ahead += kPanelChunkBytes, chunk += Codes::kChunkBytes, steps += Arithmetic::kChunkSteps;
      } while (--count);
      sums.AddTo(total, groups, spans, span_stride);
      spans += kParts * span_stride;
      if (--spans_left == 0) spans_left = group_spans, groups += kParts * kGroupFloats;
    }
  }
  Unroll<Rows>([&](auto r) JQ_LAMBDA { results[r] = total[r]; });
}

template <int Steps>
void Gemv(const Problem& p, const Kernel<Steps>& kernel, const std::vector<Segment>& segments,
          const Activations<Steps>& x, const Workers& workers) {
  const Weights& w = p.w;
  const int64_t count = segments.size();
  // Each task starts with a wait for memory, but several for each worker even out their speeds.
  constexpr int64_t kLeastTaskBytes = 32 << 10, kLongTaskBytes = 256 << 10;
  const int64_t panels = CeilDiv(w.channels, kLanes), panel_bytes = kLanes * w.row_bytes();
  const int64_t share = count * panels * panel_bytes / workers.count;
  const int64_t task_bytes = std::clamp(kLongTaskBytes, share / 8, share / 2);
  const int64_t task_panels = CeilDiv(std::max(kLeastTaskBytes, task_bytes), panel_bytes);
  const int64_t tasks = CeilDiv(panels, task_panels);

  ParallelFor(workers, count * tasks, kBetweenSmallProducts, [&](int64_t task) {
    // Copies, since the originals may share a cache line with what another thread writes.
    const Segment segment = segments[task / tasks];
    const int64_t matrix = segment.matrix, row = segment.first;
    float* results[kMostGemvRows];
    for (int64_t r = 0; r < segment.rows; ++r) results[r] = p.result(row + r);
    const int64_t first = task % tasks * task_panels * kLanes;
    const int64_t end = std::min(w.channels, first + task_panels * kLanes);
    const Scales scales(w, matrix, kernel.levels);
    const Scratch<float> scratch(scales.PanelSize() + scales.StagingSize());
    float* groups = scratch.data();
    Panels packed(w, matrix);
    for (int64_t i = 0; i < PrefetchDistance(w.row_bytes()); i += kCacheLine) {
      Prefetch</*Locality=*/2>(w.rows(matrix), first * w.row_bytes() + i);
    }
    for (int64_t channel = first; channel < end; channel += kLanes) {
      scales.DecodePanel(channel, groups + scales.PanelSize(), groups);
      Floats total[kMostGemvRows];
      kernel.MultiplyPanel(packed.At(channel), groups, x, row, segment.rows, total);
      for (int64_t r = 0; r < segment.rows; ++r) {
        StoreUpTo(results[r] + channel, total[r], w.channels - channel);
      }
    }
  });
}

}  // namespace jaxquant::JQ_ISA
