// The transposed product of few rows with many short channels, as in attention over cached values.
// Each row of the result is a weighted sum of the channels, which are decoded in registers.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kMostSummedRows = 4;
constexpr int64_t kMostSummedDepth = 512;

// One block of channels, by two vectors of columns.
struct SummedTile {
  const uint8_t* first_row;
  int64_t channels, column;
  const float* scales[2];  // As in Kernel::DecodeAlongDepth.
  int64_t groups;
  const float* x[kMostSummedRows];
  float* sums;  // Rows lie kMostSummedDepth apart.
};

template <int Rows, class Codes>
void AddWeightedTile(const Codes codes, int64_t stride, const SummedTile tile) {
  const uint8_t* chunk = tile.first_row + tile.column / kChunk * Codes::kChunkBytes;
  Floats sums[Rows][2] = {};
  for (int64_t i = 0; i < tile.channels; ++i) {
    Prefetch</*Locality=*/2>(chunk, (i + kBlockSteps) * stride);
    Floats w[2];
    const uint8_t* own = chunk + i * stride;
    InChannel(codes, own, tile.column / kChunk).AlongDepth(own, tile.column % kChunk, w);
    Unroll<2>([&](auto half) JQ_LAMBDA {
      const float* scale = tile.scales[half] + i * tile.groups;
      w[half] = MulAdd(w[half], Splat(scale[0]), Splat(scale[kBlockSteps * tile.groups]));
      Unroll<Rows>([&](auto r) JQ_LAMBDA {
        sums[r][half] = MulAdd(w[half], Splat(tile.x[r][i]), sums[r][half]);
      });
    });
  }
  Unroll<2 * Rows>([&](auto i) JQ_LAMBDA {
    float* out = tile.sums + i / 2 * kMostSummedDepth + i % 2 * kLanes;
    Store(out, Add(Load(out), sums[i / 2][i % 2]));
  });
}

// Writes out[rows][depth] for the channels [first, end).
inline void SumChannels(const Problem& p, const Kernel<kChunk>& kernel, const Segment& segment,
                        int64_t first, int64_t end, float* out) {
  const Weights& w = p.w;
  const Scales scales(w, segment.matrix, kernel.levels);
  const Scratch<float> affine(2 * kBlockSteps * w.groups);
  alignas(kCacheLine) float sums[kMostSummedRows][kMostSummedDepth] = {};
  for (int64_t channel = first; channel < end; channel += kBlockSteps) {
    SummedTile tile{};
    tile.first_row = w.rows(segment.matrix) + channel * w.stride();
    tile.channels = std::min(kBlockSteps, end - channel);
    tile.groups = w.groups;
    for (int r = 0; r < segment.rows; ++r) {
      tile.x[r] =
          static_cast<const float*>(p.x.data) + p.place(segment.first + r) * w.channels + channel;
    }
    scales.Decode(channel * w.groups, tile.channels * w.groups, kernel.levels.zero, affine.data(),
                  affine.data() + kBlockSteps * w.groups);
    for (; tile.column < w.depth; tile.column += 2 * kLanes) {
      for (int half = 0; half < 2; ++half) {
        const int64_t group = (tile.column + half * kLanes) / w.group;
        tile.scales[half] = affine.data() + std::min(group, w.groups - 1);
      }
      tile.sums = sums[0] + tile.column;
      kernel.AddWeighted(tile, segment.rows);
    }
  }
  for (int r = 0; r < segment.rows; ++r) std::copy_n(sums[r], w.depth, out + r * w.depth);
}

inline bool AreWeightedSums(const Problem& p) {
  const auto is_thin = [](const Segment& segment) { return segment.rows <= kMostSummedRows; };
  return p.w.depth <= kMostSummedDepth && p.x.type == Type::kFloat32 &&
         std::all_of(p.segments.begin(), p.segments.end(), is_thin);
}

// Each task sums a fixed slab of channels, so the result does not depend on the number of threads.
inline void WeightedSums(const Problem& p, const Kernel<kChunk>& kernel, const Workers& workers) {
  constexpr int64_t kSlab = 1024;
  const int64_t depth = p.w.depth, slabs = CeilDiv(p.w.channels, kSlab), count = p.segments.size();
  const Scratch<float> partial(slabs * p.rows * depth);
  const auto part = [&](int64_t slab, int64_t row) {
    return partial.data() + (slab * p.rows + row) * depth;
  };
  ParallelFor(workers, slabs * count, kWait, [&](int64_t task) {
    const Segment& segment = p.segments[task % count];
    const int64_t slab = task / count, end = std::min(p.w.channels, (slab + 1) * kSlab);
    SumChannels(p, kernel, segment, slab * kSlab, end, part(slab, segment.first));
  });
  for (const Segment& segment : p.segments) {
    for (int64_t row = segment.first; row < segment.first + segment.rows; ++row) {
      float* y = p.result(row);
      std::copy_n(part(0, row), depth, y);
      for (int64_t slab = 1; slab < slabs; ++slab) {
        const float* more = part(slab, row);
        for (int64_t i = 0; i < depth; ++i) y[i] += more[i];
      }
    }
  }
}

}  // namespace jaxquant::JQ_ISA
