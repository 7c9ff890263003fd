// The running sums of the kernels for few rows, which decode each chunk in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// While a kernel works through one run of so many pages, it fetches the next run, a piece from each
// page in turn. A CPU that reads one stream faster fetches in order, and half as far ahead.
constexpr uintptr_t kPageBytes = 4 << 10, kStreams = 4;
constexpr int64_t kStreamAhead = kStreams * kPageBytes;

// Called for every `Bytes` of some memory in order, this fetches all of it.
template <int Bytes>
JQ_INLINE void FetchInStreams(uintptr_t address) {
  if (kReadsOneStream) return PrefetchToL2<Bytes>(nullptr, address - kStreamAhead / 2);
  constexpr uintptr_t kPiece = std::clamp(Bytes & -Bytes, kCacheLine, 4 * kCacheLine);
  Unroll<CeilDiv(Bytes, kPiece)>([&](auto i) JQ_LAMBDA {
    const uintptr_t place = address + i * kPiece, turn = place % kStreamAhead / kPiece;
    const uintptr_t run = place - place % kStreamAhead;
    PrefetchToL2<kPiece>(nullptr, run + turn % kStreams * kPageBytes + turn / kStreams * kPiece);
  });
}

// Prefetches the first run, which a kernel that starts at `codes` assumes is already requested.
inline void FetchStart(const uint8_t* codes) {
  if (kReadsOneStream) return;
  const uintptr_t start = uintptr_t(codes), in_run = start % kStreamAhead;
  for (uintptr_t i = in_run; i < kStreamAhead; i += kCacheLine) {
    PrefetchToL2<kCacheLine>(nullptr, start - in_run + i);
  }
  for (uintptr_t i = 0; i < in_run; i += 4 * kCacheLine) {
    FetchInStreams<4 * kCacheLine>(start - in_run + kStreamAhead + i);
  }
}

// The sums of `Rows` rows of a panel, over one span or both halves of one chunk.
template <class Arithmetic, int Rows, class Codes, int Latency = Arithmetic::kLatency>
class SpanSums {
 public:
  // `groups` are the chunk's scales, and activations(row, step) gives the other factor of a step.
  template <class Stride, class F>
  JQ_INLINE void AddChunk(const Codes& codes, const uint8_t* chunk, Stride stride,
                          const float* groups, F activations) {
    [[maybe_unused]] Ints narrow[kParts][Rows] = {};
    int turns[kParts] = {};
    const auto accumulate = [&](int step, Ints w) JQ_LAMBDA {
      const int part = step * kParts / Arithmetic::kChunkSteps, turn = turns[part]++;
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        const Ints x = activations(r, step);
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

  JQ_INLINE auto Total(int part, int r) const {
    Sum sum = sums_[part][r][0];
    Unroll<kChains - 1>([&](auto chain) JQ_LAMBDA { sum = Add(sum, sums_[part][r][chain + 1]); });
    return sum;
  }

  JQ_INLINE void AddTo(Floats (&total)[Rows], const float* groups, const Span* spans,
                       int64_t span_stride) const {
    Unroll<kParts * Rows>([&](auto i) JQ_LAMBDA {
      const int part = i / Rows, r = i % Rows;
      const float* group = groups + part * kGroupFloats;
      const Sum sum = Total(part, r);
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
  static constexpr int kChains = CeilDiv(std::min(Latency, Arithmetic::kLatency), Rows* kParts);
  // With no bias, the scale can wait for the end of the group.
  static constexpr bool kScaleLast = !Arithmetic::kInteger && !Codes::kHasBias;

  Sum sums_[kParts][Rows][kChains] = {};
};

}  // namespace jaxquant::JQ_ISA
