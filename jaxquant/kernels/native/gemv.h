// The kernel for few rows. It streams the codes once, and decodes them in registers.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kGemvRows = 3;

// How far the prefetching runs ahead of the products: a panel, or more if panels are small.
JQ_INLINE int64_t PrefetchDistance(int64_t stride) {
  return std::max<int64_t>(kLanes * stride, 8 << 10);
}

// Computes `Rows` rows of eight channels. `groups` is as Scales::DecodePanel writes it.
template <class Arithmetic, int Rows, class Codes>
void GemvPanel(const Codes& codes, const uint8_t* panel, int64_t stride, const float* groups,
               const Activations<Arithmetic>& x, int64_t row, __m256 (&total)[Rows]) {
  constexpr int kChains = CeilDiv(Arithmetic::kLatency, Rows);
  constexpr int64_t kPanelChunkBytes = kLanes * Codes::kChunkBytes;
  const int64_t ahead = PrefetchDistance(stride);
  // A table has no bias, so its scale can wait for the end of the group.
  constexpr bool kScaleLast = !Arithmetic::kInteger && std::is_same_v<Codes, TableCodes>;
  for (int64_t c = 0, span = 0, left = x.group_spans; c < x.chunks; ++span) {
    typename Arithmetic::Sum sums[Rows][kChains] = {};
    [[maybe_unused]] __m256i dots[Rows] = {};
    for (const int64_t end = std::min(x.chunks, c + x.span_chunks); c < end; ++c) {
      // Eight short rows defeat the hardware prefetcher, so fetch a later panel, in order. It goes
      // to L2, which has more requests in flight than L1.
      Unroll<kPanelChunkBytes / kCacheLine>([&](auto line) JQ_LAMBDA {
        Prefetch</*Locality=*/2>(panel, ahead + c * kPanelChunkBytes + line * kCacheLine);
      });
      const int32_t* steps = x.Steps(row, c);
      int turn = 0;
      const auto accumulate = [&](int step, __m256i w) JQ_LAMBDA {
        const int chain = turn++ % kChains;
        Unroll<Rows>([&](auto r) JQ_LAMBDA {
          sums[r][chain] =
              Arithmetic::Accumulate(sums[r][chain], w, Broadcast(steps + r * kBlockSteps + step));
        });
      };
      const uint8_t* chunk = panel + c * Codes::kChunkBytes;
      if constexpr (kScaleLast) {
        codes.ForEachFloat(chunk, stride, [&](int k, __m256 w) JQ_LAMBDA {
          accumulate(k, _mm256_castps_si256(w));
        });
      } else {
        Arithmetic::ForEachStep(codes, chunk, stride, groups, accumulate);
      }
      if constexpr (Arithmetic::kNarrowSums) {
        Unroll<Rows>([&](auto r) JQ_LAMBDA {
          dots[r] = _mm256_add_epi32(dots[r], Arithmetic::Widen(sums[r][0]));
          sums[r][0] = _mm256_setzero_si256();
        });
      }
    }
    Unroll<Rows>([&](auto r) JQ_LAMBDA {
      if constexpr (Arithmetic::kInteger) {
        for (const __m256i& sum : sums[r]) dots[r] = _mm256_add_epi32(dots[r], sum);
        total[r] = AddSpan(total[r], dots[r], groups, x.Spans(row, span)[r]);
      } else {
        __m256 sum = sums[r][0];
        for (int chain = 1; chain < kChains; ++chain) sum = _mm256_add_ps(sum, sums[r][chain]);
        total[r] = kScaleLast ? _mm256_fmadd_ps(sum, _mm256_load_ps(groups), total[r])
                              : _mm256_add_ps(sum, total[r]);
      }
    });
    if (--left == 0) left = x.group_spans, groups += 2 * kLanes;
  }
}

template <class Arithmetic, class Codes>
void Gemv(const Problem& p, const std::vector<Segment>& segments, const Activations<Arithmetic>& x,
          const Workers& workers) {
  const Weights& w = p.w;
  const int64_t count = segments.size();
  const Codes codes(w);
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
    float* results[kGemvRows];
    for (int64_t r = 0; r < segment.rows; ++r) results[r] = p.result(row + r);
    const int64_t first = task % tasks * task_panels * kLanes;
    const int64_t end = std::min(w.channels, first + task_panels * kLanes);
    const Scales scales = Arithmetic::template ScalesFor<Codes>(w, matrix);
    const Scratch<float> scratch(scales.PanelSize() + scales.StagingSize());
    float* groups = scratch.data();
    Panels packed(w, matrix);
    for (int64_t i = 0; i < PrefetchDistance(w.row_bytes()); i += kCacheLine) {
      Prefetch</*Locality=*/2>(w.rows(matrix), first * w.row_bytes() + i);
    }
    for (int64_t channel = first; channel < end; channel += kLanes) {
      scales.DecodePanel(channel, groups + scales.PanelSize(), groups);
      WithConstant<kGemvRows>(segment.rows, [&](auto rows) JQ_LAMBDA {
        constexpr int kRows = decltype(rows)::value;
        __m256 total[kRows] = {};
        GemvPanel<Arithmetic, kRows>(codes, packed.At(channel), w.row_bytes(), groups, x, row,
                                     total);
        for (int r = 0; r < kRows; ++r) {
          StoreUpTo(results[r] + channel, total[r], w.channels - channel);
        }
      });
    }
  });
}

}  // namespace jaxquant::JQ_ISA
