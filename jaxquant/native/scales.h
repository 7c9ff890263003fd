// Decodes the scales of every format into one form: weight = level * scale + bias.
#pragma once

namespace jaxquant::JQ_ISA {

// A panel's scales and biases for one group.
constexpr int kGroupFloats = 2 * kLanes;

// A level stands for (level - zero) * unit times its scale, unless the format has offsets.
struct Levels {
  float zero;
  float lowered_by;  // Before the arithmetic sees it.
  float unit;
};

// The kLanes values from `index` on, as floats.
JQ_INLINE Floats LoadVector(Values v, int64_t index) {
  const auto* halves = static_cast<const uint16_t*>(v.data);
  switch (v.type) {
    case Type::kByte:
      return ToFloats(LoadUint8(static_cast<const uint8_t*>(v.data) + index));
    case Type::kBFloat16:
      return LoadBFloat16(halves + index);
    case Type::kFloat16:
      return LoadFloat16(halves + index);
    default:
      return Load(static_cast<const float*>(v.data) + index);
  }
}

JQ_INLINE float LoadOne(Values v, int64_t index) {
  const auto* halves = static_cast<const uint16_t*>(v.data);
  switch (v.type) {
    case Type::kByte:
      return static_cast<const uint8_t*>(v.data)[index];
    case Type::kBFloat16:
      return FloatOfBits(uint32_t{halves[index]} << 16);
    case Type::kFloat16:
      return FloatOfBits(FirstLane(AsInts(WidenFloat16<0>(SplatInt(halves[index])))));
    default:
      return static_cast<const float*>(v.data)[index];
  }
}

JQ_INLINE void LoadRange(Values v, int64_t first, int64_t count, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(out + i, LoadVector(v, first + i));
  for (; i < count; ++i) out[i] = LoadOne(v, first + i);
}

// Decodes `count` of a matrix's integer scales or offsets, from channel * groups + group = `first`.
// Eight codes fill whole bytes, so it takes eight at a time, in the compiler's own vectors.
inline void ReadIntegerScales(const Weights& w, const Values& values, int64_t matrix, int64_t first,
                              int64_t count, float* __restrict out) {
  using EightInts = int32_t __attribute__((vector_size(32)));
  using EightFloats = float __attribute__((vector_size(32)));
  const int bits = w.scale_bits, mask = (1 << bits) - 1;
  const int zero = w.has_offsets() ? 0 : 1 << (bits - 1);
  const EightInts shifts = EightInts{0, 1, 2, 3, 0, 1, 2, 3} * bits;
  const int64_t width = w.scale_width(), groups = w.groups, block = w.block;
  const int64_t floats = 1 + w.has_offsets(), row_floats = w.blocks() * floats;
  const Values block_scales = w.block_scales;
  const auto* bytes = static_cast<const uint8_t*>(values.data);
  const uint8_t* end = bytes + w.matrices * w.channels * width;

  int64_t row = matrix * w.channels + first / groups, start = first % groups;
  for (; count > 0; ++row, start = 0) {
    const int64_t stop = std::min(groups, start + count);
    int64_t unit_index = row * row_floats + (&values == &w.offsets), left_in_block = block;
    int64_t group = start / 8 * 8;
    if (group) unit_index += group / block * floats, left_in_block -= group % block;
    const uint8_t* codes = bytes + row * width + group / 8 * bits;
    for (; group < stop; group += 8, codes += bits) {
      uint64_t word = 0;
      if (end - codes >= 8) {
        std::memcpy(&word, codes, 8);
      } else {
        std::memcpy(&word, codes, bits);
      }
      const int32_t low = word, high = word >> 4 * bits;
      const EightInts words = {low, low, low, low, high, high, high, high};
      const EightInts counts = (words >> shifts & mask) - zero;
      const EightFloats decoded =
          __builtin_convertvector(counts, EightFloats) * LoadOne(block_scales, unit_index);
      if (group >= start && group + 8 <= stop) {
        std::memcpy(out + (group - start), &decoded, sizeof decoded);
      } else {
        for (int64_t i = std::max(group, start); i < std::min(group + 8, stop); ++i) {
          out[i - start] = decoded[i - group];
        }
      }
      if ((left_in_block -= 8) == 0) left_in_block = block, unit_index += floats;
    }
    out += stop - start, count -= stop - start;
  }
}

// The scales of one matrix of the stack, addressed by channel * groups + group.
class Scales {
 public:
  Scales(const Weights& w, int64_t matrix, Levels levels)
      : w_(w),
        matrix_(matrix),
        count_(w.scale_count()),
        width_(w.scale_width()),
        zero_(levels.zero),
        lowered_by_(levels.lowered_by),
        unit_(w.unit * levels.unit),
        tree_(w.centre ? w.tree : nullptr) {}

  // For levels that are `lowered` by so much.
  void Decode(int64_t first, int64_t count, float lowered, float* __restrict scale,
              float* __restrict bias) const {
    Read(w_.scales, first, count, scale);
    const bool offsets = w_.has_offsets(), zero_points = w_.has_zero_points();
    if (offsets) Read(w_.offsets, first, count, bias);
    for (int64_t i = 0; i < count; ++i) {
      scale[i] *= unit_;
      bias[i] = zero_points ? (lowered - bias[i]) * scale[i]
                : offsets   ? bias[i] + lowered * scale[i]
                            : (lowered - zero_) * scale[i];
    }
  }

  // What DecodeChannels leaves to its caller.
  Levels Undecoded() const {
    return w_.has_offsets() ? Levels{0, lowered_by_, 1} : Levels{zero_, lowered_by_, unit_};
  }

  // The scales of a panel in their stored order, and the biases if the format has offsets.
  struct Channels {
    const float *scales, *biases;
  };

  // `out` holds StagingSize() floats.
  Channels DecodeChannels(int64_t channel, float* out) const {
    if (!w_.has_offsets()) return {Stage(w_.scales, channel, out), nullptr};
    const int64_t count = std::min<int64_t>(w_.channels - channel, kLanes) * w_.groups;
    const int64_t size = StagingSize() / 2;
    FetchAhead(w_.scales, channel);
    FetchAhead(w_.offsets, channel);
    Decode(channel * w_.groups, count, 0, out, out + size);
    for (float* values : {out, out + size}) std::fill(values + count, values + size, 0.0f);
    return {out, out + size};
  }

  // Writes one of their groups as DecodePanel would.
  JQ_INLINE void GatherGroup(Channels stored, int64_t group, float* out) const {
    const auto gather = [&](const float* values) JQ_LAMBDA {
      return AsFloats(ByLane(
          [&](int lane) JQ_LAMBDA { return Unaligned<int32_t>(values + lane * w_.groups + group); }));
    };
    const Levels levels = Undecoded();
    const Floats scale = Mul(gather(stored.scales), Splat(levels.unit));
    const Floats offset = stored.biases ? gather(stored.biases) : Splat(0);
    Store(out, scale);
    Store(out + kLanes, MulAdd(scale, Splat(levels.lowered_by - levels.zero), offset));
  }

  // Writes [groups][scale or bias][kLanes] for the channels from `channel` on, with zeros
  // for those past the last. `staging` holds StagingSize() floats.
  void DecodePanel(int64_t channel, float* staging, float* out) const {
    const int64_t groups = w_.groups, stride = groups * sizeof(float);
    const float* scales = Stage(w_.scales, channel, staging);
    const float* offsets =
        w_.has_offsets() ? Stage(w_.offsets, channel, staging + StagingSize() / 2) : nullptr;
    const bool zero_points = w_.has_zero_points();
    const Floats unit = Splat(unit_), zero = Splat(zero_);
    for (int64_t g = 0; g < groups; g += 4) {
      Ints scale_words[4], offset_words[4] = {};
      LoadTransposed(scales + g, stride, scale_words);
      if (offsets) LoadTransposed(offsets + g, stride, offset_words);
      Unroll<4>([&](auto i) JQ_LAMBDA {
        const Floats scale = Mul(AsFloats(scale_words[i]), unit);
        Floats bias = offsets ? AsFloats(offset_words[i]) : zero;
        if (zero_points || !offsets) bias = Mul(Sub(Splat(0), bias), scale);
        if constexpr (kDotsAreSigned) bias = MulAdd(Splat(lowered_by_), scale, bias);
        Store(out + (g + i) * kGroupFloats, scale);
        Store(out + (g + i) * kGroupFloats + kLanes, bias);
      });
    }
    // The last chunk may end in a half that has no group.
    if (w_.parts() == 2 && groups % 2) std::fill_n(out + groups * kGroupFloats, kGroupFloats, 0.0f);
  }

  // Readers take several groups at a time, so both buffers have some spare.
  int64_t StagingSize() const { return 2 * (kLanes * w_.groups + kSpare); }
  int64_t PanelSize() const { return CeilDiv(w_.groups, 4) * 4 * kGroupFloats; }

 private:
  static constexpr int kSpare = 2 * kLanes;

  // `values` is the scales or the offsets.
  void Read(const Values& values, int64_t first, int64_t count, float* out) const {
    if (w_.scale_bits) return ReadIntegerScales(w_, values, matrix_, first, count, out);
    const int64_t stored = w_.per_tensor ? 1 : count;
    if (w_.per_tensor) first = 0;
    if (w_.interleaved > 1) return ReadInterleaved(values, first, count, out);
    if (&values == &w_.scales && values.type == Type::kByte) {
      DecodeBytes(first, stored, out);
    } else {
      LoadRange(values, matrix_ * count_ + first, stored, out);
    }
    std::fill(out + stored, out + count, out[0]);
  }

  void ReadInterleaved(const Values& values, int64_t first, int64_t count, float* out) const {
    const int64_t groups = w_.groups;
    int64_t group = first % groups;
    int64_t row = (w_.first_row(matrix_) + first / groups * w_.interleaved) * groups;
    for (int64_t i = 0; i < count; ++i) {
      out[i] = LoadOne(values, row + group);
      if (++group == groups) group = 0, row += w_.interleaved * groups;
    }
  }

  JQ_INLINE void FetchAhead(const Values& values, int64_t channel) const {
    if (w_.interleaved > 1) return;
    const int64_t row_bytes = width_ * SizeOf(values.type);
    const int64_t later = (matrix_ * w_.channels + channel + 2 * kLanes) * row_bytes;
    for (int64_t ahead = 0; ahead < kLanes * row_bytes; ahead += kCacheLine) {
      PrefetchToL2<kCacheLine>(values.data, later + ahead);
    }
  }

  // One panel's values as floats, with kSpare more after them. Most need no copy.
  JQ_INLINE const float* Stage(const Values& values, int64_t channel, float* staging) const {
    const int64_t first = channel * w_.groups, whole = kLanes * w_.groups;
    FetchAhead(values, channel);
    if (values.type == Type::kFloat32 && w_.interleaved == 1 && first + whole + kSpare <= count_) {
      return static_cast<const float*>(values.data) + matrix_ * count_ + first;
    }
    const int64_t count = std::clamp<int64_t>(w_.channels - channel, 0, kLanes) * w_.groups;
    if (count) Read(values, first, count, staging);
    std::fill(staging + count, staging + whole + kSpare, 0.0f);
    return staging;
  }

  // Bytes with no centre are 8-bit floats, which need no lookup: E4M3 if they have a block scale,
  // and else E8M0. Returns how many it has done.
  JQ_INLINE int64_t DecodeFloat8(const uint8_t* codes, int64_t count, float unit,
                                 float* out) const {
    const int64_t whole = count / (2 * kLanes) * (2 * kLanes);
    for (int64_t i = 0; i < whole; i += 2 * kLanes) {
      if (w_.block_scales.data) {
        Floats values[2];
        LoadFloat8<4>(codes + i, values);
        Unroll<2>([&](auto half) JQ_LAMBDA {
          Store(out + i + half * kLanes,
                Mul(Mul(values[half], Splat(kFloat8Unit<4>)), Splat(unit)));
        });
      } else {
        Unroll<2>([&](auto half) JQ_LAMBDA {
          const Floats powers = AsFloats(ShiftLeft(LoadUint8(codes + i + half * kLanes), 23));
          Store(out + i + half * kLanes, MulAdd(powers, Splat(0), powers));  // 255 is NaN.
        });
      }
    }
    return whole;
  }

  JQ_INLINE void DecodeTree(const uint8_t* codes, int64_t count, float unit, float* out) const {
    const DynamicTree tree = tree_;
    const Floats units = Splat(unit), centre = Splat(w_.centre[matrix_]);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) Store(out + i, MulAdd(tree(codes + i), units, centre));
    if (i == count) return;
    uint8_t last[kLanes] = {};
    std::memcpy(last, codes + i, count - i);
    StoreUpTo(out + i, MulAdd(tree(last), units, centre), count - i);
  }

  void DecodeBytes(int64_t first, int64_t count, float* __restrict out) const {
    const uint8_t* codes = static_cast<const uint8_t*>(w_.scales.data) + matrix_ * count_ + first;
    const int64_t first_block = matrix_ * CeilDiv(count_, w_.block);
    for (int64_t i = 0, block = first / w_.block; i < count; ++block) {
      const float unit = w_.block_scales.data ? LoadOne(w_.block_scales, first_block + block) : 1;
      const int64_t end = std::min(count, (block + 1) * w_.block - first);
      if (w_.centre) {
        DecodeTree(codes + i, end - i, unit, out + i);
        i = end;
      } else {
        i += DecodeFloat8(codes + i, end - i, unit, out + i);
        for (; i < end; ++i) out[i] = w_.tree[codes[i]] * unit;
      }
    }
  }

  const Weights& w_;
  const int64_t matrix_, count_, width_;
  const float zero_, lowered_by_, unit_;
  const DynamicTree tree_;
};

}  // namespace jaxquant::JQ_ISA
