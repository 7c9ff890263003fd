// Lays out the activations for the kernels, and quantizes them for int8 compute.
#pragma once

namespace jaxquant::JQ_ISA {

// The inner axis is cut into blocks of this many steps, so that two panels of one fit in L1.
constexpr int64_t kBlockSteps = 2048 / kLanes;

// Integer sums become floats once for each span: a run of chunks within one group and one block,
// or half a chunk for groups of 16.
struct Span {
  float scale;  // Of the activations' group.
  float sum;    // Of the span's activations, as quantized. It multiplies the weights' bias.
};

JQ_INLINE Floats AddScaled(Floats total, Ints dot, Floats weight_scale, const Span& span) {
  return MulAdd(Mul(ToFloats(dot), Splat(span.scale)), weight_scale, total);
}

// The same, plus the weights' bias times the activations' sum.
JQ_INLINE Floats AddSpan(Floats total, Ints dot, const float* group, const Span& span) {
  total = AddScaled(total, dot, Load(group), span);
  return MulAdd(Splat(span.sum), Load(group + kLanes), total);
}

// One row of x. That of a convolution is collected in `patch`, which has kLanes floats to spare.
JQ_INLINE const float* ReadRow(const Problem& p, int64_t row, float* patch) {
  const Patches v = p.patches;
  row = p.place(row);
  if (!v.positions) return p.x + row * p.inner();
  const float* start =
      p.x + row / v.position_count * v.image_size + v.positions[row % v.position_count];
  const int64_t whole = (v.run_length - 1) / kLanes * kLanes;
  float* out = patch;
  for (int64_t j = 0; j < v.run_count; ++j, out += v.run_length) {
    const float* run = start + v.runs[j];
    for (int64_t i = 0; i < whole; i += kLanes) Store(out + i, Load(run + i));
    Store(out + whole, LoadFirst(run + whole, v.run_length - whole));
  }
  return patch;
}

// Brings the 32 bytes of a chunk into the order of a layout's quads.
class ChunkOrder {
 public:
  void Set(int place, int position) {
    const bool is_across = place / 16 != position / 16;
    index_[is_across][place] = position % 16;
    index_[!is_across][place] = 128;
  }

  JQ_INLINE Ints operator()(Ints bytes) const {
    return Or(LookUpBytes(bytes, LoadInts(index_[0])),
              LookUpBytes(SwapLanes<4>(bytes), LoadInts(index_[1])));
  }

 private:
  uint8_t index_[2][sizeof(Ints)] = {};
};

// A chunk has 32 steps of floats, 16 of 16-bit integers, or 8 of bytes.
template <int ChunkSteps>
class Activations {
 public:
  static constexpr bool kInteger = ChunkSteps < kChunk;
  static constexpr int64_t kBlockChunks = kBlockSteps / ChunkSteps;

  // Holds `rows` rows from `first` on.
  Activations(const Problem& p, const ChunkOrder& order, Levels levels, int64_t first, int64_t rows,
              const Workers& workers)
      : chunks(CeilDiv(p.inner(), kChunk)),
        span_chunks(p.w.groups == 1 ? kBlockChunks : std::gcd(p.w.group_chunks(), kBlockChunks)),
        group_spans(CeilDiv(p.w.group_chunks(), span_chunks)),
        p_(p),
        order_(order),
        level_shift_(p.w.has_offsets() ? 0 : levels.lowered_by - levels.zero),
        first_(first),
        rows_(rows),
        span_stride_(rows < kLineRows ? rows : (CeilDiv(rows, kLineRows) | 1) * kLineRows),
        steps_(CeilDiv(chunks, kBlockChunks) * rows_ * kBlockSteps),
        spans_(SpanCount()),
        starts_(SpanCount()) {
    const int64_t task_rows = CeilDiv(kTaskValues, p.inner());
    ParallelFor(workers, CeilDiv(rows_, task_rows), kWait, [&](int64_t task) {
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
    return steps_.data() + start + within * ChunkSteps;
  }

  // Rows follow each other.
  Span* Spans(int64_t row, int64_t span) const {
    return spans_.data() + (span * span_stride_ + row - first_);
  }

  // If the format has no offsets, an integer sum that starts from this needs no bias.
  int32_t* Starts(int64_t row, int64_t span) const {
    return starts_.data() + (span * span_stride_ + row - first_);
  }

  int64_t span_stride() const { return span_stride_; }
  bool has_offsets() const { return p_.w.has_offsets(); }

  const int64_t chunks, span_chunks, group_spans;

 private:
  static constexpr int64_t kTaskValues = 1 << 15;
  static constexpr float kTieBreak = 1 + 0x1p-18f;  // _TIE_BREAK in activations.py

  // Spans lie an odd number of lines apart, or a row's would all fall into one set of the cache.
  static constexpr int64_t kLineRows = kCacheLine / sizeof(int32_t);

  int64_t SpanCount() const {
    return kInteger ? (CeilDiv(chunks, span_chunks) * p_.w.parts() + 1) * span_stride_ : 0;
  }

  void Prepare(int64_t row, const float* x) {
    const int64_t whole = p_.inner() / kChunk;
    float tail[kChunk] = {};
    std::copy(x + whole * kChunk, x + p_.inner(), tail);
    const auto values = [&](int64_t chunk) { return chunk < whole ? x + chunk * kChunk : tail; };
    if constexpr (!kInteger) {
      for (int64_t c = 0; c < chunks; ++c) std::memcpy(Steps(row, c), values(c), sizeof(tail));
    } else if (p_.w.parts() == 2) {
      for (int64_t c = 0; c < chunks; ++c) QuantizeHalves(row, c, values(c));
    } else {
      for (int64_t group = 0; group < p_.w.groups; ++group) Quantize(row, group, values);
    }
  }

  template <class F>
  void Quantize(int64_t row, int64_t group, F values) {
    const int64_t first = group * p_.w.group_chunks();
    const int64_t end = std::min(chunks, first + p_.w.group_chunks());
    Ints largest = {};
    for (int64_t c = first; c < end; ++c) {
      Unroll<kChunkVectors>(
          [&](auto i) JQ_LAMBDA { largest = Max(largest, Sizes(values(c) + i * kLanes)); });
    }
    const float scale = ScaleFor(largest);
    const Floats inverse = Inverse(scale);

    for (int64_t c = first, span = group * group_spans; c < end; ++span) {
      Ints sum = {};
      for (const int64_t stop = std::min(end, c + span_chunks); c < stop; ++c) {
        Ints codes[kChunkVectors];
        Unroll<kChunkVectors>([&](auto i) JQ_LAMBDA {
          codes[i] = RoundToInts(Mul(Load(values(c) + i * kLanes), inverse));
          sum = Add(sum, codes[i]);
        });
        StoreChunk(codes, Steps(row, c));
      }
      StoreSpan(row, span, scale, sum);
    }
  }

  void QuantizeHalves(int64_t row, int64_t chunk, const float* x) {
    constexpr int kVectors = kChunkVectors / 2;
    Ints codes[kChunkVectors];
    Unroll<2>([&](auto half) JQ_LAMBDA {
      const float* own = x + half * kChunk / 2;
      Ints largest = {}, sum = {};
      Unroll<kVectors>([&](auto i) JQ_LAMBDA { largest = Max(largest, Sizes(own + i * kLanes)); });
      const float scale = ScaleFor(largest);
      Unroll<kVectors>([&](auto i) JQ_LAMBDA {
        codes[half * kVectors + i] = RoundToInts(Mul(Load(own + i * kLanes), Inverse(scale)));
        sum = Add(sum, codes[half * kVectors + i]);
      });
      StoreSpan(row, 2 * chunk + half, scale, sum);
    });
    StoreChunk(codes, Steps(row, chunk));
  }

  // Magnitudes are compared as integers, among which NaN and infinity are the largest.
  static JQ_INLINE Ints Sizes(const float* x) { return And(AsInts(Load(x)), SplatInt(INT32_MAX)); }

  static JQ_INLINE float ScaleFor(Ints sizes) {
    const auto max = [&](Ints a, Ints b) JQ_LAMBDA { return Max(a, b); };
    const float largest = FloatOfBits(FirstLane(Reduce(sizes, max)));
    return std::isfinite(largest) ? largest * (1.0f / 127) : NAN;
  }

  static JQ_INLINE Floats Inverse(float scale) {
    return Splat(std::isnormal(scale) ? kTieBreak / scale : 0);
  }

  JQ_INLINE void StoreSpan(int64_t row, int64_t span, float scale, Ints sums) {
    const auto add = [&](Ints a, Ints b) JQ_LAMBDA { return Add(a, b); };
    const uint32_t sum = FirstLane(Reduce(sums, add));  // It may wrap if the scale is NaN.
    *Spans(row, span) = {scale, scale * static_cast<float>(static_cast<int32_t>(sum))};
    *Starts(row, span) = sum * level_shift_;
  }

  JQ_INLINE void StoreChunk(const Ints (&codes)[kChunkVectors], int32_t* out) const {
    const Ints bytes = order_(NarrowToBytes(codes));
    const Ints widened[] = {WidenInt8<0>(bytes), WidenInt8<1>(bytes)};
    std::memcpy(out, ChunkSteps == 16 ? widened : &bytes, ChunkSteps * sizeof(*out));
  }

  const Problem& p_;
  const ChunkOrder order_;
  const int32_t level_shift_;
  const int64_t first_, rows_, span_stride_;
  Scratch<int32_t> steps_;
  Scratch<Span> spans_;  // With one more for each row, at which a loop may end.
  Scratch<int32_t> starts_;
};

}  // namespace jaxquant::JQ_ISA
