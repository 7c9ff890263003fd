// The kernel for many rows on a `Bfloat16Unit`. It decodes each strip to floats with its scales, as
// float compute does, and rounds that. So it serves every format, and transposed products too.
#pragma once

namespace jaxquant::JQ_ISA {

// A strip of this many values of the inner axis fills most of L1.
constexpr int64_t kRoundedBlock = 512;

// The activations in pairs, as [block of the inner axis][row][steps].
class RoundedRows {
 public:
  // The extra cache line keeps a tile's rows out of each other's sets.
  static constexpr int64_t kStride = kRoundedBlock / 2 + kCacheLine / sizeof(float);

  // It holds `rows` rows from `first` on. A tile may reach past the last, into zeros.
  RoundedRows(const Problem& p, int64_t first, int64_t rows, const Workers& workers)
      : first_(first),
        rows_(rows + kTileSide),
        pairs_(CeilDiv(p.inner(), kRoundedBlock) * rows_ * kStride) {
    const int64_t inner = RoundUp(p.inner(), kChunk), task_rows = CeilDiv(1 << 15, inner);
    ParallelFor(workers, CeilDiv(rows_, task_rows), kWait, [&](int64_t task) {
      const Scratch<float> copy(inner + kLanes);
      for (int64_t r = task * task_rows; r < std::min(rows_, (task + 1) * task_rows); ++r) {
        const float* x = r < rows ? ReadRotatedRow(p, first + r, copy.data()) : nullptr;
        if (!x || inner > p.inner()) {
          if (x && x != copy.data()) std::copy_n(x, p.inner(), copy.data());
          std::fill(copy.data() + (x ? p.inner() : 0), copy.data() + inner, 0.0f);
          x = copy.data();
        }
        for (int64_t at = 0; at < inner; at += kRoundedBlock) {
          RoundLine(x + at, std::min(kRoundedBlock, inner - at), At(first + r, at));
        }
      }
    });
  }

  float* At(int64_t row, int64_t block_start) const {
    return pairs_.data() + (block_start / kRoundedBlock * rows_ + row - first_) * kStride;
  }

 private:
  const int64_t first_, rows_;
  Scratch<float> pairs_;
};

// Writes [steps][kStripColumns] pairs, for `count` values of the inner axis from `first` on.
template <class Strips>
void DecodeRounded(Strips& strip, int64_t first, int64_t count, float* out) {
  alignas(kCacheLine) Ints steps[2 * kBlockSteps];
  for (int64_t done = 0; done < count; done += kBlockSteps) {
    const int64_t length = std::min(kBlockSteps, count - done), chunk = (first + done) / kChunk;
    strip.After(0, chunk, chunk + length / kChunk).Finish();
    strip.Decode(0, chunk, chunk + length / kChunk, steps);
    for (int64_t run = 0; run < 2 * length; run += 4 * kLanes) {
      for (int64_t i = run; i < run + 2 * kLanes; ++i, out += kLanes) {
        Store(out, RoundToPairs(AsFloats(steps[i]), AsFloats(steps[i + 2 * kLanes])));
      }
    }
  }
}

// `decoder` is what the strips need beside the weights.
template <class Strips, class Decoder>
void RoundedGemmTask(const Problem& p, const Decoder& decoder, const RoundedRows& x,
                     const Segment& block, int64_t column, int64_t columns) {
  const int64_t rows = RoundUp(block.rows, kTileSide), inner = RoundUp(p.inner(), kChunk);
  std::vector<std::unique_ptr<Strips>> strips;
  for (int64_t c = 0; c < columns; c += kStripColumns) {
    const int64_t count = std::min(kStripColumns, columns - c);
    strips.push_back(std::make_unique<Strips>(p.w, decoder, block.matrix, column + c, count));
  }
  const Scratch<float> sums(strips.size() * rows * kStripColumns);
  const Scratch<float> weights(kRoundedBlock / 2 * kStripColumns);
  const BlockMultiplier multiply(p.unit);
  for (int64_t first = 0; first < inner; first += kRoundedBlock) {
    const int64_t count = std::min(kRoundedBlock, inner - first);
    for (size_t s = 0; s < strips.size(); ++s) {
      DecodeRounded(*strips[s], first, count, weights.data());
      float* own = sums.data() + s * rows * kStripColumns;
      multiply({x.At(block.first, first), weights.data(), own, x.kStride, kStripColumns,
                kStripColumns, rows, kStripColumns, count / 2, first > 0});
      if (first + count == inner) WriteStrip(p, own, block, column + s * kStripColumns);
    }
  }
}

template <class Strips, class Decoder>
__attribute__((noinline)) void RoundedGemm(const Problem& p, const Decoder& decoder,
                                           const Workers& workers) {
  // Tiles multiply so fast that decoding must be spread over more rows. Their CPUs have a large L2.
  const int64_t most_rows = p.unit == Bfloat16Unit::kDots ? 256 : 512, most_columns = 256;
  std::vector<Segment> blocks;
  for (const Segment& segment : p.segments) AddBlocks(segment, most_rows, kTileSide, blocks);
  const int64_t count = blocks.size();
  if (p.rows >= most_rows * kTasksPerWorker * workers.count * 2) {  // As in GemmByBlock.
    return ParallelFor(workers, count, kLeave, [&](int64_t task) {
      const RoundedRows x(p, blocks[task].first, blocks[task].rows, Workers{1, {}});
      for (int64_t column = 0; column < p.outer(); column += most_columns) {
        RoundedGemmTask<Strips>(p, decoder, x, blocks[task], column,
                                std::min(most_columns, p.outer() - column));
      }
    });
  }
  const RoundedRows x(p, 0, p.rows, workers);
  ForEachTask(p, blocks, most_columns, workers,
              [&](const Segment& block, auto column, auto columns) {
                RoundedGemmTask<Strips>(p, decoder, x, block, column, columns);
              });
}

}  // namespace jaxquant::JQ_ISA
