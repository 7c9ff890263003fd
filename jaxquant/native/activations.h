// Lays out the activations for the kernels, and quantizes them for int8 compute.
#pragma once

namespace jaxquant::JQ_ISA {

// The inner axis is cut into blocks of this many steps, so that two panels of one fit in L1.
constexpr int64_t kBlockSteps = 2048 / kLanes;

// Integer sums become floats once for each span: a run of chunks within one group and one block,
// or half a chunk for groups of 16. Its activations share a scale.
struct Span {
  float scale;
  float sum;  // Of the span's activations, as quantized. It multiplies the weights' bias.
};

// The rounding error of a span with an outlier, itself rounded. Few spans have one, so the main
// loops skip them, and their products are added afterwards.
template <int ChunkSteps>
struct SecondBytes {
  int64_t row, first_chunk, chunks;
  int64_t group;  // The weights', or the first of two.
  Span parts[2];
  int32_t steps[kMostSpanChunks * ChunkSteps];
};

template <int ChunkSteps>
using SecondByteList = std::vector<const SecondBytes<ChunkSteps>*>;

JQ_INLINE Floats AddScaled(Floats total, Ints dot, Floats weight_scale, const Span& span) {
  return MulAdd(Mul(ToFloats(dot), Splat(span.scale)), weight_scale, total);
}

// The same, plus the weights' bias times the activations' sum.
JQ_INLINE Floats AddSpan(Floats total, Ints dot, const float* group, const Span& span) {
  total = AddScaled(total, dot, Load(group), span);
  return MulAdd(Splat(span.sum), Load(group + kLanes), total);
}

// Where in the images a patch starts.
JQ_INLINE const float* PatchOf(const Problem& p, int64_t place) {
  const Patches& v = p.patches;
  const auto* image = static_cast<const float*>(p.x.data) + place / v.position_count * v.image_size;
  return image + v.positions[place % v.position_count];
}

// One row of x in floats. If it must be made, it is put in `patch`, which has kLanes to spare.
JQ_INLINE const float* ReadRow(const Problem& p, int64_t row, float* patch) {
  const Patches v = p.patches;
  row = p.place(row);
  if (p.x.type != Type::kFloat32) return LoadRange(p.x, row * p.inner(), p.inner(), patch), patch;
  if (!v.positions) return static_cast<const float*>(p.x.data) + row * p.inner();
  const float* start = PatchOf(p, row);
  const int64_t whole = (v.run_length - 1) / kLanes * kLanes;
  float* out = patch;
  for (int64_t j = 0; j < v.run_count; ++j, out += v.run_length) {
    const float* run = start + v.runs[j];
    for (int64_t i = 0; i < whole; i += kLanes) Store(out + i, Load(run + i));
    Store(out + whole, LoadFirst(run + whole, v.run_length - whole));
  }
  return patch;
}

// The same in the coordinates of the row's matrix. It may be null if the row meets none.
inline const float* ReadRotatedRow(const Problem& p, int64_t row, float* copy) {
  const float* x = ReadRow(p, row, copy);
  if (!p.w.input_scales) return x;
  const Segment* segment = p.segment_of(row);
  if (!segment) return nullptr;
  Rotate(x, p.w, segment->matrix, copy);
  return copy;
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
        span_chunks(p.w.groups == 1 ? kLongestSpan : std::gcd(p.w.group_chunks(), kLongestSpan)),
        group_spans(CeilDiv(p.w.group_chunks(), span_chunks)),
        p_(p),
        order_(order),
        level_shift_(p.w.has_offsets() ? 0 : levels.lowered_by - levels.zero),
        first_(first),
        rows_(rows),
        span_stride_(rows < kLineRows ? rows : (CeilDiv(rows, kLineRows) | 1) * kLineRows),
        task_rows_(CeilDiv(kTaskValues * (HasSpansInImage() ? 4 : 1), p.inner())),
        steps_(CeilDiv(chunks, kBlockChunks) * rows_ * kBlockSteps),
        spans_(SpanCount()),
        starts_(SpanCount()),
        second_bytes_(kInteger ? CeilDiv(rows_, task_rows_) : 0) {
    ParallelFor(workers, CeilDiv(rows_, task_rows_), kWait, [&](int64_t task) {
      const int64_t end = first + std::min(rows_, (task + 1) * task_rows_);
      if constexpr (kInteger) {
        if (HasSpansInImage()) return QuantizePatches(first + task * task_rows_, end);
      }
      const bool is_read_in_place =
          p.x.type == Type::kFloat32 && !p.patches.positions && !p.w.input_scales;
      const Scratch<float> copy(is_read_in_place ? 0 : p.inner() + kLanes);
      for (int64_t row = first + task * task_rows_; row < end; ++row) {
        if (const float* x = ReadRotatedRow(p, row, copy.data())) Prepare(row, x);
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

  // Those of `rows` rows from `row` on, in the order of their rows and then of their chunks.
  SecondByteList<ChunkSteps> SecondBytesOf(int64_t row, int64_t rows) const {
    SecondByteList<ChunkSteps> found;
    if constexpr (kInteger) {
      for (int64_t task = TaskOf(row); task <= TaskOf(row + rows - 1); ++task) {
        for (const auto& bytes : second_bytes_[task]) {
          if (bytes.row >= row && bytes.row < row + rows) found.push_back(&bytes);
        }
      }
    }
    return found;
  }

  int64_t span_stride() const { return span_stride_; }
  bool has_offsets() const { return p_.w.has_offsets(); }

  const int64_t chunks, span_chunks, group_spans;

 private:
  static constexpr int64_t kTaskValues = 1 << 15;
  static constexpr int64_t kLongestSpan = kInteger ? kMostSpanChunks : kBlockChunks;

  // Spans lie an odd number of lines apart, or a row's would all fall into one set of the cache.
  static constexpr int64_t kLineRows = kCacheLine / sizeof(int32_t);

  int64_t SpanCount() const {
    return kInteger ? (CeilDiv(chunks, span_chunks) * p_.w.parts() + 1) * span_stride_ : 0;
  }

  int64_t TaskOf(int64_t row) const { return (row - first_) / task_rows_; }

  void Prepare(int64_t row, const float* x) {
    if constexpr (!kInteger) {
      for (int64_t c = 0; c < p_.inner() / kChunk; ++c) {
        std::memcpy(Steps(row, c), x + c * kChunk, kChunk * sizeof(*x));
      }
      if (const int64_t rest = p_.inner() % kChunk) {
        std::fill_n(Steps(row, chunks - 1), kChunk, 0);
        std::memcpy(Steps(row, chunks - 1), x + p_.inner() - rest, rest * sizeof(*x));
      }
    } else if (p_.w.parts() == 2) {
      Quantize<2>(row, x);
    } else {
      Quantize<1>(row, x);
    }
  }

  template <int Parts>
  void Quantize(int64_t row, const float* x) {
    const int64_t inner = p_.inner();
    float padded[kMostSpanChunks * kChunk];
    for (int64_t first = 0, span = 0; first < chunks; first += span_chunks, span += Parts) {
      const int64_t count = std::min(span_chunks, chunks - first);
      const float* values = x + first * kChunk;
      if ((first + count) * kChunk > inner) {
        std::fill(std::copy(values, x + inner, padded), padded + count * kChunk, 0.0f);
        values = padded;
      }
      QuantizeSpan<Parts>(row, span, first, count, values);
    }
  }

  // For `count` chunks from `first` on. Returns whether they got second bytes.
  template <int Parts>
  JQ_INLINE bool QuantizeSpan(int64_t row, int64_t span, int64_t first, int64_t count,
                              const float* values) {
    const int64_t most_swamped = p_.most_swamped;
    ByteRounding<Parts> rounding(values, count);
    rounding.Round([&](int64_t c, const Ints(&codes)[kChunkVectors])
                       JQ_LAMBDA { StoreChunk(codes, Steps(row, first + c)); });
    int swamped_parts = 0;
    Unroll<Parts>([&](auto part) JQ_LAMBDA {
      *Spans(row, span + part) = SpanOf(rounding.scales[part], rounding.sums[part]);
      *Starts(row, span + part) = rounding.sums[part] * level_shift_;
      if (most_swamped < 16) swamped_parts |= rounding.NeedsSecondByte(part, most_swamped) << part;
    });
    if (swamped_parts) AddSecondBytes<Parts>(row, first, count, values, swamped_parts);
    return swamped_parts;
  }

  // Whether each span of a patch lies in one piece in its image.
  bool HasSpansInImage() const {
    return kInteger && p_.patches.positions && !p_.w.input_scales && p_.w.parts() == 1 &&
           p_.patches.run_length % (span_chunks * kChunk) == 0;
  }

  // Neighbouring patches overlap, so most spans are copies of one that was rounded just before.
  void QuantizePatches(int64_t first_row, int64_t end_row) {
    struct Rounded {
      const float* values;
      int64_t row, span, second_bytes;  // The last is a place in the task's list, or -1.
    };
    constexpr int64_t kRemembered = 1024;
    Rounded recent[kRemembered] = {};
    auto& second_bytes = second_bytes_[TaskOf(first_row)];
    const int64_t length = span_chunks * kChunk, shift = __builtin_ctzll(length * sizeof(float));
    const Patches v = p_.patches;
    for (int64_t row = first_row; row < end_row; ++row) {
      const float* patch = PatchOf(p_, p_.place(row));
      for (int64_t run = 0, span = 0; run < v.run_count; ++run) {
        for (int64_t at = 0; at < v.run_length; at += length, ++span) {
          const float* values = patch + v.runs[run] + at;
          const int64_t chunk = span * span_chunks;
          Rounded& known = recent[(uintptr_t(values) >> shift) % kRemembered];
          if (known.values != values) {
            const int64_t place = second_bytes.size();
            const bool has_second = QuantizeSpan<1>(row, span, chunk, span_chunks, values);
            known = {values, row, span, has_second ? place : -1};
            continue;
          }
          const int32_t* steps = Steps(known.row, known.span * span_chunks);
          for (int64_t i = 0; i < span_chunks * ChunkSteps; i += ChunkSteps) {
            std::memcpy(Steps(row, chunk) + i, steps + i, ChunkSteps * sizeof(*steps));
          }
          *Spans(row, span) = *Spans(known.row, known.span);
          *Starts(row, span) = *Starts(known.row, known.span);
          if (known.second_bytes < 0) continue;
          auto& bytes = second_bytes.emplace_back(second_bytes[known.second_bytes]);
          bytes.row = row, bytes.first_chunk = chunk, bytes.group = chunk / p_.w.group_chunks();
        }
      }
    }
  }

  template <int Parts>
  __attribute__((noinline)) void AddSecondBytes(int64_t row, int64_t first, int64_t count,
                                                const float* values, int swamped_parts) {
    const ByteRounding<Parts> first_bytes(values, count);
    float remainders[kMostSpanChunks * kChunk];
    std::fill_n(remainders, kChunk, 0.0f);  // For a half that needs none.
    for (int part = 0; part < Parts; ++part) {
      if (swamped_parts >> part & 1) first_bytes.WriteRemainders(part, remainders);
    }
    SecondBytes<ChunkSteps>& bytes = second_bytes_[TaskOf(row)].emplace_back();
    bytes.row = row, bytes.first_chunk = first, bytes.chunks = count;
    bytes.group = first / p_.w.group_chunks() * Parts;
    ByteRounding<Parts> rounding(remainders, count);
    rounding.Round([&](int64_t c, const Ints(&codes)[kChunkVectors])
                       JQ_LAMBDA { StoreChunk(codes, bytes.steps + c * ChunkSteps); });
    for (int part = 0; part < Parts; ++part) {
      bytes.parts[part] = SpanOf(rounding.scales[part], rounding.sums[part]);
    }
  }

  static JQ_INLINE Span SpanOf(float scale, uint32_t sum) {
    return {scale, scale * static_cast<float>(static_cast<int32_t>(sum))};
  }

  JQ_INLINE void StoreChunk(const Ints (&codes)[kChunkVectors], int32_t* out) const {
    const Ints bytes = order_(NarrowToBytes(codes));
    const Ints widened[] = {WidenInt8<0>(bytes), WidenInt8<1>(bytes)};
    std::memcpy(out, ChunkSteps == 16 ? widened : &bytes, ChunkSteps * sizeof(*out));
  }

  const Problem& p_;
  const ChunkOrder order_;
  const int32_t level_shift_;
  const int64_t first_, rows_, span_stride_, task_rows_;
  Scratch<int32_t> steps_;
  Scratch<Span> spans_;  // With one more for each row, at which a loop may end.
  Scratch<int32_t> starts_;
  std::vector<std::vector<SecondBytes<ChunkSteps>>> second_bytes_;  // Each task has its own.
};

}  // namespace jaxquant::JQ_ISA
