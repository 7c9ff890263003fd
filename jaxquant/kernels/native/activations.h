// Lays out the activations for the kernels, and quantizes them for int8 compute.
#pragma once

namespace jaxquant::JQ_ISA {

// The inner axis is cut into blocks of this many steps, so that 16 channels of one fit in L1.
constexpr int64_t kBlockSteps = 256;

// Integer sums become floats once for each span: a run of chunks within one group and one block.
struct Span {
  float scale;  // Of the activations' group.
  float sum;    // Of the span's activations, as quantized. It multiplies the weights' bias.
};

// total + (dot * weight scale * activation scale) + (weight bias * activation sum)
JQ_INLINE __m256 AddSpan(__m256 total, __m256i dot, const float* group, const Span& span) {
  const __m256 scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(dot), _mm256_set1_ps(span.scale));
  total = _mm256_fmadd_ps(scaled, _mm256_load_ps(group), total);
  return _mm256_fmadd_ps(_mm256_set1_ps(span.sum), _mm256_load_ps(group + kLanes), total);
}

// One row of x. That of a convolution is collected in `patch`, which has kLanes floats to spare.
JQ_INLINE const float* ReadRow(const Problem& p, int64_t row, float* patch) {
  const Patches v = p.patches;
  row = p.place(row);
  if (!v.positions) return p.x + row * p.inner();
  const float* start =
      p.x + row / v.position_count * v.image_size + v.positions[row % v.position_count];
  const int64_t whole = (v.run_length - 1) / kLanes * kLanes;
  const __m256i rest = _mm256_cmpgt_epi32(_mm256_set1_epi32(v.run_length - whole),
                                          _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  float* out = patch;
  for (int64_t j = 0; j < v.run_count; ++j, out += v.run_length) {
    const float* run = start + v.runs[j];
    for (int64_t i = 0; i < whole; i += kLanes) _mm256_storeu_ps(out + i, _mm256_loadu_ps(run + i));
    _mm256_storeu_ps(out + whole, _mm256_maskload_ps(run + whole, rest));
  }
  return patch;
}

template <class Arithmetic>
class Activations {
 public:
  static constexpr int64_t kBlockChunks = kBlockSteps / Arithmetic::kChunkSteps;

  // Holds `rows` rows from `first` on.
  Activations(const Problem& p, int64_t first, int64_t rows, const Workers& workers)
      : chunks(CeilDiv(p.inner(), kChunk)),
        span_chunks(p.w.groups == 1 ? kBlockChunks : std::gcd(p.w.group_chunks, kBlockChunks)),
        group_spans(CeilDiv(p.w.group_chunks, span_chunks)),
        p_(p),
        first_(first),
        rows_(rows),
        steps_(CeilDiv(chunks, kBlockChunks) * rows_ * kBlockSteps),
        spans_(Arithmetic::kInteger ? CeilDiv(chunks, span_chunks) * rows_ : 0) {
    const int64_t task_rows = CeilDiv(kTaskValues, p.inner());
    ParallelFor(workers, CeilDiv(rows_, task_rows), kBetweenSmallProducts, [&](int64_t task) {
      const Scratch<float> copy(p.patches.positions || p.w.input_scales ? p.inner() + kLanes : 0);
      const int64_t end = first + std::min(rows_, (task + 1) * task_rows);
      for (int64_t row = first + task * task_rows; row < end; ++row) {
        const float* x = ReadRow(p, row, copy.data());
        if (p.w.input_scales) {
          const Segment* segment = p.segment_of(row);
          if (!segment) continue;
          Rotate(x, p.w, segment->matrix, copy.data());
          x = copy.data();
        }
        Prepare(row, x);
      }
    });
  }

  // Within a block, chunks follow each other, and rows lie kBlockSteps apart.
  int32_t* Steps(int64_t row, int64_t chunk) const {
    const uint64_t block = uint64_t(chunk) / kBlockChunks, within = uint64_t(chunk) % kBlockChunks;
    const int64_t start = (block * rows_ + row - first_) * kBlockSteps;
    return steps_.data() + start + within * Arithmetic::kChunkSteps;
  }

  // Rows follow each other.
  Span* Spans(int64_t row, int64_t span) const {
    return spans_.data() + (span * rows_ + row - first_);
  }

  const int64_t chunks, span_chunks, group_spans;

 private:
  static constexpr int64_t kTaskValues = 1 << 15;
  static constexpr float kTieBreak = 1 + 0x1p-18f;  // _TIE_BREAK in activations.py

  void Prepare(int64_t row, const float* x) {
    const int64_t whole = p_.inner() / kChunk;
    float tail[kChunk] = {};
    std::copy(x + whole * kChunk, x + p_.inner(), tail);
    const auto values = [&](int64_t chunk) { return chunk < whole ? x + chunk * kChunk : tail; };
    if constexpr (Arithmetic::kInteger) {
      for (int64_t group = 0; group < p_.w.groups; ++group) Quantize(row, group, values);
    } else {
      for (int64_t c = 0; c < chunks; ++c) std::memcpy(Steps(row, c), values(c), sizeof(tail));
    }
  }

  template <class F>
  void Quantize(int64_t row, int64_t group, F values) {
    const int64_t first = group * p_.w.group_chunks;
    const int64_t end = std::min(chunks, first + p_.w.group_chunks);
    // Magnitudes are compared as integers, among which NaN and infinity are the largest.
    __m256i largest = _mm256_setzero_si256();
    for (int64_t c = first; c < end; ++c) {
      Unroll<4>([&](auto i) JQ_LAMBDA {
        const __m256i bits = _mm256_castps_si256(_mm256_loadu_ps(values(c) + i * kLanes));
        largest = _mm256_max_epi32(largest, _mm256_and_si256(bits, _mm256_set1_epi32(INT32_MAX)));
      });
    }
    const auto max = [&](__m256i a, __m256i b) JQ_LAMBDA { return _mm256_max_epi32(a, b); };
    const float magnitude = _mm256_cvtss_f32(_mm256_castsi256_ps(Reduce(largest, max)));
    const float scale = std::isfinite(magnitude) ? magnitude * (1.0f / 127) : NAN;
    const __m256 inverse = _mm256_set1_ps(std::isnormal(scale) ? kTieBreak / scale : 0);

    const auto add = [&](__m256i a, __m256i b) JQ_LAMBDA { return _mm256_add_epi32(a, b); };
    for (int64_t c = first, span = group * group_spans; c < end; ++span) {
      __m256i sum = _mm256_setzero_si256();
      for (const int64_t stop = std::min(end, c + span_chunks); c < stop; ++c) {
        __m256i codes[4];
        Unroll<4>([&](auto i) JQ_LAMBDA {
          const __m256 x = _mm256_loadu_ps(values(c) + i * kLanes);
          codes[i] = _mm256_cvtps_epi32(_mm256_mul_ps(x, inverse));
          sum = add(sum, codes[i]);
        });
        Arithmetic::StoreChunk(codes, Steps(row, c));
      }
      const int total = _mm_cvtsi128_si32(_mm256_castsi256_si128(Reduce(sum, add)));
      *Spans(row, span) = {scale, scale * static_cast<float>(total)};
    }
  }

  template <class F>
  static JQ_INLINE __m256i Reduce(__m256i v, F combine) {
    v = combine(v, _mm256_permute2x128_si256(v, v, 1));
    v = combine(v, _mm256_shuffle_epi32(v, 0x4e));
    return combine(v, _mm256_shuffle_epi32(v, 0xb1));
  }

  const Problem& p_;
  const int64_t first_, rows_;
  Scratch<int32_t> steps_;
  Scratch<Span> spans_;
};

}  // namespace jaxquant::JQ_ISA
