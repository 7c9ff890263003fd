// The kernel for many rows: a batch-reduce GEMM over blocks of the inner axis. Each strip of
// weights is decoded once into L1, and multiplied by tiles of rows whose sums stay in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// Adds the products of one chunk to a tile of Rows x 16.
template <class Arithmetic, int Rows, class Sum>
JQ_INLINE void Accumulate(const __m256i* w, const int32_t* x, Sum (&sums)[Rows][2]) {
#pragma GCC unroll 8
  for (int64_t step = 0; step < Arithmetic::kChunkSteps; ++step) {
    const __m256i left = w[2 * step], right = w[2 * step + 1];
    Unroll<Rows>([&](auto r) JQ_LAMBDA {
      const __m256i value = Broadcast(x + r * kBlockSteps + step);
      sums[r][0] = Arithmetic::Accumulate(sums[r][0], left, value);
      sums[r][1] = Arithmetic::Accumulate(sums[r][1], right, value);
    });
  }
}

// One decoded strip: chunks [first_chunk, end_chunk) of 16 columns.
struct Strip {
  const __m256i* steps;
  int64_t first_chunk, end_chunk;
  // For int8 compute: the first span, how many more its group has, and each half's first group.
  int64_t span, spans_left;
  const float* groups[2];
  Lookahead next;
};

// Adds one strip's products to tile[Rows][16].
template <int Rows>
void AddTile(Strip& strip, const Activations<FloatArithmetic>& x, int64_t row, float* tile) {
  __m256 sums[Rows][2];
  Unroll<2 * Rows>([&](auto i)
                       JQ_LAMBDA { sums[i / 2][i % 2] = _mm256_load_ps(tile + i * kLanes); });
  const __m256i* w = strip.steps;
  const int32_t* steps = x.Steps(row, strip.first_chunk);
  for (int64_t c = strip.first_chunk; c < strip.end_chunk; ++c, w += 2 * kChunk, steps += kChunk) {
    strip.next.Step();
    Accumulate<FloatArithmetic>(w, steps, sums);
  }
  Unroll<2 * Rows>([&](auto i)
                       JQ_LAMBDA { _mm256_store_ps(tile + i * kLanes, sums[i / 2][i % 2]); });
}

template <int Rows, class Arithmetic>
void AddTile(Strip& strip, const Activations<Arithmetic>& x, int64_t row, float* tile) {
  constexpr int kSteps = Arithmetic::kChunkSteps;
  const __m256i* w = strip.steps;
  const int32_t* steps = x.Steps(row, strip.first_chunk);
  int64_t group = 0, left = strip.spans_left;
  for (int64_t c = strip.first_chunk, span = strip.span; c < strip.end_chunk; ++span) {
    __m256i dots[Rows][2] = {};
    for (const int64_t end = std::min(strip.end_chunk, c + x.span_chunks); c < end; ++c) {
      strip.next.Step();
      if constexpr (Arithmetic::kNarrowSums) {
        __m256i sums[Rows][2] = {};
        Accumulate<Arithmetic>(w, steps, sums);
        Unroll<2 * Rows>([&](auto i) JQ_LAMBDA {
          __m256i& dot = dots[i / 2][i % 2];
          dot = _mm256_add_epi32(dot, Arithmetic::Widen(sums[i / 2][i % 2]));
        });
      } else {
        Accumulate<Arithmetic>(w, steps, dots);
      }
      w += 2 * kSteps, steps += kSteps;
    }
    const Span* spans = x.Spans(row, span);
    Unroll<2 * Rows>([&](auto i) JQ_LAMBDA {
      float* out = tile + i * kLanes;
      _mm256_store_ps(out, AddSpan(_mm256_load_ps(out), dots[i / 2][i % 2],
                                   strip.groups[i % 2] + group, spans[i / 2]));
    });
    if (--left == 0) left = x.group_spans, group += 2 * kLanes;
  }
}

// Computes `rows` rows from `row` on, by `columns` columns from `column` on.
template <class Arithmetic, class Strips>
void GemmTask(const Problem& p, const Activations<Arithmetic>& x, int64_t row, int64_t rows,
              int64_t column, int64_t columns) {
  Strips decoder(p.w, row / p.rows, column, columns);
  const int64_t strips = CeilDiv(columns, kStripColumns);
  // The sums are kept apart from y, whose long rows would fall into the same few cache sets.
  const Scratch<float> sums(strips * rows * kStripColumns);
  std::fill_n(sums.data(), strips * rows * kStripColumns, 0.0f);
  alignas(kCacheLine) __m256i steps[2 * kBlockSteps];

  for (int64_t chunk = 0; chunk < x.chunks; chunk += x.kBlockChunks) {
    Strip strip{steps, chunk, std::min(x.chunks, chunk + x.kBlockChunks), 0, 0, {}, {}};
    strip.span = chunk / x.span_chunks;
    strip.spans_left = x.group_spans - strip.span % x.group_spans;
    for (int64_t s = 0; s < strips; ++s) {
      decoder.Decode(s, chunk, strip.end_chunk, steps);
      strip.next = decoder.After(s, chunk, strip.end_chunk);
      if constexpr (Arithmetic::kInteger) {
        const int64_t group = strip.span / x.group_spans * 2 * kLanes;
        for (int half = 0; half < 2; ++half)
          strip.groups[half] = decoder.Groups(2 * s + half) + group;
      }
      for (int64_t r = 0; r < rows; r += Arithmetic::kTileRows) {
        WithConstant<Arithmetic::kTileRows>(rows - r, [&](auto tile_rows) JQ_LAMBDA {
          float* tile = sums.data() + (s * rows + r) * kStripColumns;
          AddTile<decltype(tile_rows)::value>(strip, x, row + r, tile);
        });
      }
      strip.next.Finish();
    }
  }

  for (int64_t r = 0; r < rows; ++r) {
    float* out = p.y + (row + r) * p.outer() + column;
    for (int64_t c = 0; c < columns; c += kLanes) {
      const float* sum = sums.data() + (c / kStripColumns * rows + r) * kStripColumns;
      StoreUpTo(out + c, _mm256_load_ps(sum + c % kStripColumns), columns - c);
    }
  }
}

template <class Arithmetic, class Strips>
void Gemm(const Problem& p, const Workers& workers) {
  const Activations<Arithmetic> x(p, workers);
  // A task's block of activations and its sums share L2.
  constexpr int64_t kMostRows = 192, kMostColumns = 128, kTasksPerWorker = 4;
  constexpr int64_t kTile = Arithmetic::kTileRows;
  const int64_t rows = CeilDiv(CeilDiv(p.rows, CeilDiv(p.rows, kMostRows)), kTile) * kTile;
  const int64_t row_tasks = CeilDiv(p.rows, rows);
  // A helper would wake too late for a product of fewer multiplications. Decoding a weight costs
  // about as much as eight rows do.
  constexpr double kLeastShared = 4e6;
  const bool is_small = (p.rows + 8.0) * p.stack * p.inner() * p.outer() < kLeastShared;
  const Workers team = is_small ? Workers{1, {}} : workers;
  const int64_t wanted = is_small ? 1 : CeilDiv(team.count * kTasksPerWorker, p.stack * row_tasks);
  const int64_t columns =
      std::min(kMostColumns, CeilDiv(p.outer(), wanted * kStripColumns) * kStripColumns);
  const int64_t column_tasks = CeilDiv(p.outer(), columns);

  ParallelFor(team, p.stack * row_tasks * column_tasks, kNoWait, [&](int64_t task) {
    const int64_t column = task % column_tasks * columns;
    const int64_t row = task / column_tasks % row_tasks * rows;
    const int64_t matrix = task / column_tasks / row_tasks;
    GemmTask<Arithmetic, Strips>(p, x, matrix * p.rows + row, std::min(rows, p.rows - row), column,
                                 std::min(columns, p.outer() - column));
  });
}

}  // namespace jaxquant::JQ_ISA
