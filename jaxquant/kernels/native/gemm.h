// The kernel for many rows: a batch-reduce GEMM over blocks of the inner axis. Each strip of
// weights is decoded once into L1, and multiplied by tiles of rows whose sums stay in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// Adds the products of one chunk to a tile of Rows x 16.
template <class Arithmetic, int Rows, class Sum>
JQ_INLINE void Accumulate(const __m256i* w, const int32_t* x, Sum (&sums)[Rows][2]) {
  constexpr int kUnrolled = Arithmetic::kUnrolledSteps;
#pragma GCC unroll 8
  for (int64_t first = 0; first < Arithmetic::kChunkSteps; first += kUnrolled) {
    Unroll<kUnrolled>([&](auto i) JQ_LAMBDA {
      const int64_t step = first + i;
      const __m256i left = w[2 * step], right = w[2 * step + 1];
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        const __m256i value = Broadcast(x + r * kBlockSteps + step);
        sums[r][0] = Arithmetic::Accumulate(sums[r][0], left, value);
        sums[r][1] = Arithmetic::Accumulate(sums[r][1], right, value);
      });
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

// Computes the rows of `block`, by `columns` columns from `column` on.
template <class Arithmetic, class Strips>
void GemmTask(const Problem& p, const Activations<Arithmetic>& x, const Segment& block,
              int64_t column, int64_t columns) {
  const int64_t row = block.first, rows = block.rows;
  Strips decoder(p.w, block.matrix, column, columns);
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
    float* out = p.result(row + r) + column;
    for (int64_t c = 0; c < columns; c += kLanes) {
      const float* sum = sums.data() + (c / kStripColumns * rows + r) * kStripColumns;
      StoreUpTo(out + c, _mm256_load_ps(sum + c % kStripColumns), columns - c);
    }
  }
}

// A task's block of activations and its sums share L2.
constexpr int64_t kMostRows = 192, kMostColumns = 128, kTasksPerWorker = 4;

// Cuts a segment into even blocks of whole tiles.
template <class Arithmetic>
void AddBlocks(const Segment& segment, std::vector<Segment>& blocks) {
  constexpr int64_t kTile = Arithmetic::kTileRows;
  const int64_t even = CeilDiv(segment.rows, CeilDiv(segment.rows, kMostRows));
  const int64_t rows = CeilDiv(even, kTile) * kTile;
  for (int64_t row = 0; row < segment.rows; row += rows) {
    blocks.push_back({segment.matrix, segment.first + row, std::min(rows, segment.rows - row)});
  }
}

// The workers share the activations, and each task takes some columns of one block.
template <class Arithmetic, class Strips>
void Gemm(const Problem& p, const std::vector<Segment>& blocks, const Activations<Arithmetic>& x,
          const Workers& workers) {
  const int64_t count = blocks.size();
  // A helper would wake too late for a product of fewer multiplications. Decoding a weight costs
  // about as much as eight rows do.
  constexpr double kLeastShared = 4e6;
  const bool is_small = (p.rows + 8.0 * count) * p.inner() * p.outer() < kLeastShared;
  const Workers team = is_small ? Workers{1, {}} : workers;
  const int64_t wanted = is_small ? 1 : CeilDiv(team.count * kTasksPerWorker, count);
  const int64_t columns =
      std::min(kMostColumns, CeilDiv(p.outer(), wanted * kStripColumns) * kStripColumns);
  const int64_t column_tasks = CeilDiv(p.outer(), columns);

  ParallelFor(team, count * column_tasks, kNoWait, [&](int64_t task) {
    const int64_t column = task % column_tasks * columns;
    GemmTask<Arithmetic, Strips>(p, x, blocks[task / column_tasks], column,
                                 std::min(columns, p.outer() - column));
  });
}

// With blocks enough for every worker, each task takes a whole one. Its activations are then
// prepared where they are used, and never leave the cache.
template <class Arithmetic, class Strips>
void GemmByBlock(const Problem& p, const std::vector<Segment>& blocks, const Workers& workers) {
  ParallelFor(workers, blocks.size(), kNoWait, [&](int64_t task) {
    const Segment& block = blocks[task];
    const Activations<Arithmetic> x(p, block.first, block.rows, Workers{1, {}});
    for (int64_t column = 0; column < p.outer(); column += kMostColumns) {
      GemmTask<Arithmetic, Strips>(p, x, block, column, std::min(kMostColumns, p.outer() - column));
    }
  });
}

}  // namespace jaxquant::JQ_ISA
