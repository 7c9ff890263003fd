// Decodes strips for the GEMM: one block of the inner axis by 16 columns, as [step][2] vectors.
// Each class serves the columns [first, first + count) of one matrix.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kStripColumns = 2 * kLanes;

// Prefetches `rows` runs of `bytes` bytes, a line at a time. Called between multiplications, it
// hides the wait for memory, which a burst of prefetches would not.
struct Lookahead {
  const uint8_t* base;
  int64_t offset, stride, rows, bytes, done = 0;

  JQ_INLINE void Step() {
    if (rows == 0) return;
    Prefetch</*Locality=*/2>(base, offset + done);
    if ((done += kCacheLine) >= bytes) done = 0, offset += stride, --rows;
  }

  void Finish() {
    while (rows) Step();
  }
};

// For products that contract the depth, whose columns are channels.
template <class Arithmetic, class Codes>
class ChannelStrips {
 public:
  ChannelStrips(const Weights& w, int64_t matrix, int64_t first, int64_t count)
      : w_(w),
        codes_(w),
        rows_(w.rows(matrix)),
        panels_(w, matrix),
        scales_(Arithmetic::template ScalesFor<Codes>(w, matrix)),
        first_(first),
        strips_(CeilDiv(count, kStripColumns)),
        groups_(2 * strips_ * scales_.PanelSize() + scales_.StagingSize()) {
    for (int64_t panel = 0; panel < 2 * strips_; ++panel) {
      scales_.DecodePanel(first + panel * kLanes, Groups(2 * strips_), Groups(panel));
    }
  }

  float* Groups(int64_t panel) const { return groups_.data() + panel * scales_.PanelSize(); }

  // The codes of the strip after this one: the one beside it, or the first of the next block.
  Lookahead After(int64_t strip, int64_t first_chunk, int64_t end_chunk) const {
    const bool is_last = strip + 1 == strips_;
    const int64_t channel = first_ + (is_last ? 0 : strip + 1) * kStripColumns;
    const int64_t offset = (is_last ? end_chunk : first_chunk) * Codes::kChunkBytes;
    return {rows_, channel * w_.row_bytes() + offset, w_.row_bytes(), kStripColumns,
            (end_chunk - first_chunk) * Codes::kChunkBytes};
  }

  void Decode(int64_t strip, int64_t first_chunk, int64_t end_chunk, __m256i* out) {
    const int64_t stride = w_.row_bytes();
    for (int half = 0; half < 2; ++half) {
      const uint8_t* panel = panels_.At(first_ + strip * kStripColumns + half * kLanes);
      const float* group = Groups(2 * strip + half) + first_chunk / w_.group_chunks * 2 * kLanes;
      int64_t left = w_.group_chunks - first_chunk % w_.group_chunks;
      __m256i* steps = out + half;
      for (int64_t c = first_chunk; c < end_chunk; ++c, steps += 2 * Arithmetic::kChunkSteps) {
        const uint8_t* chunk = panel + c * Codes::kChunkBytes;
        Arithmetic::ForEachStep(codes_, chunk, stride, group,
                                [&](int step, __m256i w) JQ_LAMBDA { steps[2 * step] = w; });
        if (--left == 0) left = w_.group_chunks, group += 2 * kLanes;
      }
    }
  }

 private:
  const Weights& w_;
  const Codes codes_;
  const uint8_t* rows_;
  Panels panels_;
  const Scales scales_;
  const int64_t first_, strips_;
  Scratch<float> groups_;
};

// For transposed products, whose columns run along the depth. Float compute only.
template <class Codes>
class DepthStrips {
 public:
  DepthStrips(const Weights& w, int64_t matrix, int64_t first, int64_t count)
      : w_(w),
        codes_(w),
        rows_(w.rows(matrix)),
        scales_(FloatArithmetic::ScalesFor<Codes>(w, matrix)),
        first_(first),
        strips_(CeilDiv(count, kStripColumns)),
        first_group_(GroupOf(first)),
        groups_(GroupOf(first + count - 1) + 1 - first_group_),
        affine_(kBlockSteps * 2 * groups_) {}

  // Each strip fetches its share of the next block's rows.
  Lookahead After(int64_t strip, int64_t, int64_t end_chunk) const {
    const int64_t share = CeilDiv(kBlockSteps, strips_), bytes = Codes::kChunkBytes;
    const int64_t offset = (end_chunk * kChunk + strip * share) * w_.row_bytes();
    return {rows_, offset + first_ / kChunk * bytes, w_.row_bytes(), share,
            CeilDiv(strips_, 2) * bytes};
  }

  // The strips of a block must be decoded in order, since the first decodes the block's scales.
  void Decode(int64_t strip, int64_t first_chunk, int64_t end_chunk, __m256i* out) {
    const int64_t first = first_chunk * kChunk, stride = w_.row_bytes();
    const int64_t steps = (end_chunk - first_chunk) * kChunk;
    const int64_t channels = std::min(steps, w_.channels - first);
    float* affine = affine_.data();  // [channel][scale or bias][group]
    for (int64_t i = 0; strip == 0 && i < channels; ++i) {
      float* scale = affine + i * 2 * groups_;
      scales_.Decode((first + i) * w_.groups + first_group_, groups_, scale, scale + groups_);
    }
    const int64_t column = first_ + strip * kStripColumns;
    const uint8_t* chunk = rows_ + first * stride + column / kChunk * Codes::kChunkBytes;
    const int part = column % kChunk / kLanes;
    affine += GroupOf(column) - first_group_;
    for (int64_t i = 0; i < channels; ++i) {
      const __m256 scale = _mm256_set1_ps(affine[i * 2 * groups_]);
      const __m256 bias = _mm256_set1_ps(affine[(i * 2 + 1) * groups_]);
      Unroll<2>([&](auto half) JQ_LAMBDA {
        const __m256 levels = codes_.AlongDepth(chunk + i * stride, part + half);
        out[2 * i + half] = _mm256_castps_si256(_mm256_fmadd_ps(levels, scale, bias));
      });
    }
    std::memset(out + 2 * channels, 0, 2 * (steps - channels) * sizeof(*out));
  }

 private:
  int64_t GroupOf(int64_t column) const { return column / kChunk / w_.group_chunks; }

  const Weights& w_;
  const Codes codes_;
  const uint8_t* rows_;
  const Scales scales_;
  const int64_t first_, strips_, first_group_, groups_;
  Scratch<float> affine_;
};

}  // namespace jaxquant::JQ_ISA
