// The kernel for many rows: a batch-reduce GEMM over blocks of the inner axis. Each strip of
// weights is decoded once into L1, and multiplied by tiles of rows whose sums stay in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// From sums[rows][kStripColumns] to the result.
inline void WriteStrip(const Problem& p, const float* sums, const Segment& block, int64_t column) {
  const int64_t outer = p.outer(), columns = outer - column;
  for (int64_t r = 0; r < block.rows; ++r, sums += kStripColumns) {
    float* out = p.y + p.place(block.first + r) * outer + column;
    StoreUpTo(out, Load(sums), columns);
    if (columns > kLanes) StoreUpTo(out + kLanes, Load(sums + kLanes), columns - kLanes);
  }
}

// Computes the rows of `block`, by `columns` columns from `column` on.
template <class Strips, int Steps>
void GemmTask(const Problem& p, const Kernel<Steps>& kernel, const Activations<Steps>& x,
              const Segment& block, int64_t column, int64_t columns) {
  const int64_t row = block.first, rows = block.rows;
  Strips decoder(p.w, kernel, block.matrix, column, columns);
  const int64_t strips = CeilDiv(columns, kStripColumns);
  // The sums are kept apart from y, whose long rows would fall into the same few cache sets.
  const Scratch<float> sums(strips * rows * kStripColumns);
  alignas(kCacheLine) Ints steps[2 * kBlockSteps];
  const SecondByteList<Steps> second_bytes = x.SecondBytesOf(row, rows);
  SecondByteList<Steps> in_block;

  for (int64_t chunk = 0; chunk < x.chunks; chunk += x.kBlockChunks) {
    Strip strip{steps, chunk,   std::min(x.chunks, chunk + x.kBlockChunks), 0, 0, {},
                {},    nullptr, p.outer() * int64_t{sizeof(float)}};
    strip.span = chunk / x.span_chunks;
    strip.spans_left = x.group_spans - strip.span % x.group_spans;
    in_block.clear();
    for (const auto* bytes : second_bytes) {
      if (bytes->first_chunk >= chunk && bytes->first_chunk < strip.end_chunk) {
        in_block.push_back(bytes);
      }
    }
    for (int64_t s = 0; s < strips; ++s) {
      float* own_sums = sums.data() + s * rows * kStripColumns;
      const int64_t own_column = column + s * kStripColumns;
      if (chunk == 0) std::fill_n(own_sums, rows * kStripColumns, 0.0f);
      strip.results = chunk == 0 && p.order.empty() ? p.result(row) + own_column : nullptr;
      decoder.Decode(s, chunk, strip.end_chunk, steps);
      strip.next = decoder.After(s, chunk, strip.end_chunk);
      if constexpr (Activations<Steps>::kInteger) {
        const int64_t group = strip.span / x.group_spans * p.w.parts() * kGroupFloats;
        const float* const groups[] = {decoder.Groups(2 * s), decoder.Groups(2 * s + 1)};
        for (int half = 0; half < 2; ++half) strip.groups[half] = groups[half] + group;
        kernel.AddSecondBytes(strip, groups, in_block, row, own_sums);
      }
      kernel.AddStrip(strip, x, row, rows, own_sums);
      strip.next.Finish();
      if (strip.end_chunk == x.chunks) WriteStrip(p, own_sums, block, own_column);
    }
  }
}

// A task's block of activations and its sums share L2.
constexpr int64_t kMostRows = 192, kMostColumns = 128, kTasksPerWorker = 4;

// Cuts a segment into even blocks of whole tiles.
inline void AddBlocks(const Segment& segment, int64_t most_rows, int64_t tile_rows,
                      std::vector<Segment>& blocks) {
  const int64_t even = CeilDiv(segment.rows, CeilDiv(segment.rows, most_rows));
  const int64_t rows = CeilDiv(even, tile_rows) * tile_rows;
  for (int64_t row = 0; row < segment.rows; row += rows) {
    blocks.push_back({segment.matrix, segment.first + row, std::min(rows, segment.rows - row)});
  }
}

// Calls multiply(block, column, columns) in tasks that each take some columns of one block.
template <class F>
void ForEachTask(const Problem& p, const std::vector<Segment>& blocks, int64_t most_columns,
                 const Workers& workers, const F& multiply) {
  const int64_t count = blocks.size();
  if (count == 0) return;
  // A helper would wake too late for a product of fewer multiplications. Decoding a weight costs
  // about as much as eight rows do.
  constexpr double kLeastShared = 4e6;
  const bool is_small = (p.rows + 8.0 * count) * p.inner() * p.outer() < kLeastShared;
  const Workers team = is_small ? Workers{1, {}} : workers;
  const int64_t wanted = is_small ? 1 : CeilDiv(team.count * kTasksPerWorker, count);
  const int64_t columns =
      std::min(most_columns, CeilDiv(p.outer(), wanted * kStripColumns) * kStripColumns);
  const int64_t column_tasks = CeilDiv(p.outer(), columns);

  ParallelFor(team, count * column_tasks, kLeave, [&](int64_t task) {
    const int64_t column = task % column_tasks * columns;
    multiply(blocks[task / column_tasks], column, std::min(columns, p.outer() - column));
  });
}

// With enough blocks for every worker, each task takes a whole one. Its activations are then
// prepared where they are used, and never leave the cache.
template <class Strips, int Steps>
void GemmByBlock(const Problem& p, const Kernel<Steps>& kernel, const std::vector<Segment>& blocks,
                 const Workers& workers) {
  ParallelFor(workers, blocks.size(), kLeave, [&](int64_t task) {
    const Segment& block = blocks[task];
    const Activations<Steps> x(p, kernel.order, kernel.levels, block.first, block.rows,
                               Workers{1, {}});
    for (int64_t column = 0; column < p.outer(); column += kMostColumns) {
      GemmTask<Strips>(p, kernel, x, block, column, std::min(kMostColumns, p.outer() - column));
    }
  });
}

}  // namespace jaxquant::JQ_ISA
