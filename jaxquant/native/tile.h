// The GEMM's inner loops, which multiply a decoded strip by rows whose sums stay in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// Adds the products of `Steps` steps to a tile of Rows x 2 vectors.
template <class Arithmetic, int Steps, int Rows, class Sum>
JQ_INLINE void Accumulate(const Ints* w, const int32_t* x, Sum (&sums)[Rows][2]) {
  constexpr int kUnrolled = Arithmetic::kUnrolledSteps;
#pragma GCC unroll 8
  for (int64_t first = 0; first < Steps; first += kUnrolled) {
    Unroll<kUnrolled>([&](auto i) JQ_LAMBDA {
      const int64_t step = first + i;
      const Ints left = w[2 * step], right = w[2 * step + 1];
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        const Ints value = SplatInt(x[r * kBlockSteps + step]);
        sums[r][0] = Arithmetic::Accumulate(sums[r][0], left, value);
        sums[r][1] = Arithmetic::Accumulate(sums[r][1], right, value);
      });
    });
  }
}

// The same for an arithmetic with narrow sums.
template <class Arithmetic, int Steps, int Rows>
JQ_INLINE void AccumulateNarrow(const Ints* w, const int32_t* x, Ints (&sums)[Rows][2]) {
  constexpr int kRun = Arithmetic::kNarrowSteps;
  // A short run's weights fit in registers. For a long one, it is the narrow sums of all rows.
  constexpr int kTogether = kRun > 2 ? Rows : 1;
  Unroll<Steps / kRun * Rows / kTogether>([&](auto i) JQ_LAMBDA {
    const int first = i * kTogether / Rows * kRun, row = i * kTogether % Rows;
    Ints narrow[kTogether][2];
    Unroll<kRun * kTogether>([&](auto j) JQ_LAMBDA {
      const int step = first + j / kTogether, r = j % kTogether;
      const Ints value = SplatInt(x[(row + r) * kBlockSteps + step]);
      Unroll<2>([&](auto side) JQ_LAMBDA {
        Ints& sum = narrow[r][side];
        sum = j < kTogether ? Arithmetic::Start(w[2 * step + side], value)
                            : Arithmetic::Accumulate(sum, w[2 * step + side], value);
      });
    });
    Unroll<2 * kTogether>([&](auto j) JQ_LAMBDA {
      Ints& sum = sums[row + j / 2][j % 2];
      sum = Arithmetic::Widen(sum, narrow[j / 2][j % 2]);
    });
  });
}

template <class Arithmetic, int Steps, int Rows>
JQ_INLINE void AccumulateIntegers(const Ints* w, const int32_t* x, Ints (&sums)[Rows][2]) {
  if constexpr (Arithmetic::kNarrowSteps) {
    AccumulateNarrow<Arithmetic, Steps>(w, x, sums);
  } else {
    Accumulate<Arithmetic, Steps>(w, x, sums);
  }
}

// One decoded strip: chunks [first_chunk, end_chunk) of kStripColumns columns.
struct Strip {
  const Ints* steps;
  int64_t first_chunk, end_chunk;
  // For int8 compute: the first span, how many more its group has, and each half's first group.
  int64_t span, spans_left;
  const float* groups[2];
  Lookahead next;
  // Where its results will go, if that is still to be fetched. Stores that miss would hold up the
  // task.
  const float* results;
  int64_t result_stride;
};

// Adds one strip's products to tile[Rows][kStripColumns].
template <int Rows>
void AddFloatTile(Strip& strip, const Activations<kChunk>& x, int64_t row, float* tile) {
  Floats sums[Rows][2];
  Unroll<2 * Rows>([&](auto i) JQ_LAMBDA { sums[i / 2][i % 2] = Load(tile + i * kLanes); });
  const Ints* w = strip.steps;
  const int32_t* steps = x.Steps(row, strip.first_chunk);
  for (int64_t c = strip.first_chunk; c < strip.end_chunk; ++c, w += 2 * kChunk, steps += kChunk) {
    strip.next.Step();
    Accumulate<FloatArithmetic, kChunk>(w, steps, sums);
  }
  Unroll<2 * Rows>([&](auto i) JQ_LAMBDA { Store(tile + i * kLanes, sums[i / 2][i % 2]); });
}

// It counts in parts of chunks.
template <class Arithmetic, int Rows>
void AddIntegerTile(Strip& strip, const Activations<Arithmetic::kChunkSteps>& x, int64_t row,
                    float* tile) {
  constexpr int kParts = Arithmetic::kParts, kSteps = Arithmetic::kChunkSteps / kParts;
  const Ints* w = strip.steps;
  const int32_t* steps = x.Steps(row, strip.first_chunk);
  int64_t parts = (strip.end_chunk - strip.first_chunk) * kParts;
  // Copies, which the stores below cannot change.
  const int64_t stride = x.span_stride(), span_chunks = x.span_chunks, group_spans = x.group_spans;
  const bool has_offsets = x.has_offsets();
  const Span* spans = x.Spans(row, strip.span * kParts);
  const int32_t* starts = x.Starts(row, strip.span * kParts);
  const float* groups[] = {strip.groups[0], strip.groups[1]};
  for (int64_t left = strip.spans_left; parts > 0; spans += stride, starts += stride) {
    Prefetch(spans, 2 * Rows * sizeof(*spans));
    Prefetch(starts, 2 * Rows * sizeof(*starts));
    Ints dots[Rows][2];
    Unroll<Rows>([&](auto r) JQ_LAMBDA { dots[r][0] = dots[r][1] = SplatInt(starts[r]); });
    int64_t count = kParts == 1 ? std::min(parts, span_chunks) : 1;
    parts -= count;
    do {
      strip.next.Step();
      AccumulateIntegers<Arithmetic, kSteps>(w, steps, dots);
      w += 2 * kSteps, steps += kSteps;
    } while (--count);
    const Floats scales[] = {Load(groups[0]), Load(groups[1])};
    if (has_offsets) {
      Unroll<2 * Rows>([&](auto i) JQ_LAMBDA {
        float* out = tile + i * kLanes;
        Store(out, AddSpan(Load(out), dots[i / 2][i % 2], groups[i % 2], spans[i / 2]));
      });
    } else {
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        const Span span = spans[r];
        Unroll<2>([&](auto side) JQ_LAMBDA {
          float* out = tile + (2 * r + side) * kLanes;
          Store(out, AddScaled(Load(out), dots[r][side], scales[side], span));
        });
      });
    }
    if (--left == 0) left = group_spans, groups[0] += kGroupFloats, groups[1] += kGroupFloats;
  }
}

// Adds the products of one span's second bytes to its row of sums.
template <class Arithmetic>
JQ_INLINE void AddSecondByteTile(const Strip& strip, const float* const (&groups)[2],
                                 const SecondBytes<Arithmetic::kChunkSteps>& bytes, float* sums) {
  constexpr int kSteps = Arithmetic::kChunkSteps / Arithmetic::kParts;
  const Ints* w =
      strip.steps + (bytes.first_chunk - strip.first_chunk) * 2 * Arithmetic::kChunkSteps;
  const int32_t* steps = bytes.steps;
  for (int part = 0; part < Arithmetic::kParts; ++part) {
    Ints dots[1][2] = {};
    for (int64_t c = 0; c < bytes.chunks; ++c, w += 2 * kSteps, steps += kSteps) {
      AccumulateIntegers<Arithmetic, kSteps>(w, steps, dots);
    }
    Unroll<2>([&](auto side) JQ_LAMBDA {
      const float* group = groups[side] + (bytes.group + part) * kGroupFloats;
      float* out = sums + side * kLanes;
      Store(out, AddSpan(Load(out), dots[0][side], group, bytes.parts[part]));
    });
  }
}

template <class Arithmetic>
void AddTiles(Strip& strip, const Activations<Arithmetic::kChunkSteps>& x, int64_t row,
              int64_t rows, float* sums) {
  for (int64_t r = 0; r < rows; r += Arithmetic::kTileRows) {
    WithConstant<Arithmetic::kTileRows>(rows - r, [&](auto tile_rows) JQ_LAMBDA {
      constexpr int kRows = decltype(tile_rows)::value;
      for (int i = 0; strip.results && i < kRows; ++i) {
        PrefetchToL2<kStripColumns * sizeof(float)>(strip.results, (r + i) * strip.result_stride);
      }
      if constexpr (Arithmetic::kInteger) {
        AddIntegerTile<Arithmetic, kRows>(strip, x, row + r, sums + r * kStripColumns);
      } else {
        AddFloatTile<kRows>(strip, x, row + r, sums + r * kStripColumns);
      }
    });
  }
}

}  // namespace jaxquant::JQ_ISA
