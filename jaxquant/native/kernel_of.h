// The Kernel for one arithmetic and one layout.
#pragma once

namespace jaxquant::JQ_ISA {

template <class Arithmetic, class Codes>
class KernelOf final : public Kernel<Arithmetic::kChunkSteps> {
 public:
  using Rows = Activations<Arithmetic::kChunkSteps>;

  explicit KernelOf(const Weights& w)
      : codes_(w), stride_(w.stride()), group_chunks_(w.group_chunks()) {
    this->levels = Arithmetic::template LevelsOf<Codes>();
    this->gemv_rows = Codes::kGemvRows;
    this->tile_rows = Arithmetic::kTileRows;
    if constexpr (Arithmetic::kInteger) {
      for (int i = 0; i < kChunk; ++i) this->order.Set(i, Codes::Position(i / 4, i % 4));
    }
  }

  void MultiplyPanel(const uint8_t* panel, const float* groups, const Rows& x, int64_t row,
                     int64_t rows, Floats* total) const override {
    if constexpr (Codes::kIsFasterAlongDepth && Codes::kParts == 1) {
      *total = DotsAlongDepth(codes_, panel, stride_, groups, x, row);
    } else {
      WithConstant<Codes::kGemvRows>(rows, [&](auto count) JQ_LAMBDA {
        GemvPanel<Arithmetic, decltype(count)::value>(codes_, panel, stride_, groups, x, row,
                                                      total);
      });
    }
  }

  Floats StreamPanel(const uint8_t* panel, const float* scales, const float* biases,
                     const Windows<Arithmetic::kChunkSteps>& windows) const override {
    if constexpr (Arithmetic::kInteger) {
      return JQ_ISA::StreamPanel<Arithmetic>(codes_, panel, scales, biases, windows);
    }
    return Floats{};
  }

  void DotSecondBytes(const uint8_t* panel, const SecondBytes<Arithmetic::kChunkSteps>& bytes,
                      Ints* dots) const override {
    if constexpr (Arithmetic::kInteger) {
      SpanSums<Arithmetic, 1, Codes> sums;
      for (int64_t c = 0; c < bytes.chunks; ++c) {
        const int32_t* steps = bytes.steps + c * Arithmetic::kChunkSteps;
        const int64_t index = bytes.first_chunk + c;
        const uint8_t* chunk = panel + index * Codes::kChunkBytes;
        sums.AddChunk(InPanel(codes_, chunk, stride_, index), chunk, stride_, nullptr,
                      [&](int, int step) JQ_LAMBDA { return SplatInt(steps[step]); });
      }
      Unroll<Codes::kParts>([&](auto part) JQ_LAMBDA { dots[part] = sums.Total(part, 0); });
    }
  }

  void DecodePanel(const uint8_t* panel, const float* groups, int64_t first_chunk,
                   int64_t end_chunk, Ints* out) const override {
    constexpr int kAdvance = Codes::kParts * kGroupFloats;
    const Codes codes = codes_;  // Copies, which the stores below cannot change.
    const int64_t stride = stride_;
    groups += first_chunk / group_chunks_ * kAdvance;
    int64_t left = group_chunks_ - first_chunk % group_chunks_;
    for (int64_t c = first_chunk; c < end_chunk; ++c) {
      Ints* steps = out + (c - first_chunk) * 2 * Arithmetic::kChunkSteps;
      const uint8_t* chunk = panel + c * Codes::kChunkBytes;
      Arithmetic::ForEachStep(InPanel(codes, chunk, stride, c), chunk, stride, groups,
                              [&](int step, Ints w) JQ_LAMBDA { steps[2 * step] = w; });
      if (--left == 0) left = group_chunks_, groups += kAdvance;
    }
  }

  void DecodeAlongDepth(const uint8_t* first_row, int64_t channels, int64_t column,
                        const float* const (&affine)[2], int64_t groups, Ints* out) const override {
    if constexpr (!Arithmetic::kInteger) {
      const Codes codes = codes_;
      const uint8_t* chunk = first_row + column / kChunk * Codes::kChunkBytes;
      const int64_t stride = stride_;
      const float* const first_scales[] = {affine[0], affine[1]};
      for (int64_t i = 0; i < channels; ++i) {
        Floats values[2];
        const uint8_t* own = chunk + i * stride;
        InChannel(codes, own, column / kChunk).AlongDepth(own, column % kChunk, values);
        Unroll<2>([&](auto half) JQ_LAMBDA {
          const float* scale = first_scales[half] + i * groups;
          out[2 * i + half] =
              AsInts(MulAdd(values[half], Splat(scale[0]), Splat(scale[kBlockSteps * groups])));
        });
      }
    }
  }

  void AddWeighted(const SummedTile& tile, int64_t rows) const override {
    if constexpr (!Arithmetic::kInteger) {
      WithConstant<kMostSummedRows>(rows, [&](auto count) JQ_LAMBDA {
        AddWeightedTile<decltype(count)::value>(WithAnyGroups(codes_), stride_, tile);
      });
    }
  }

  void AddStrip(Strip& strip, const Rows& x, int64_t row, int64_t rows,
                float* sums) const override {
    AddTiles<Arithmetic>(strip, x, row, rows, sums);
  }

  void AddSecondBytes(const Strip& strip, const float* const (&groups)[2],
                      const SecondByteList<Arithmetic::kChunkSteps>& list, int64_t row,
                      float* sums) const override {
    if constexpr (Arithmetic::kInteger) {
      for (const auto* bytes : list) {
        AddSecondByteTile<Arithmetic>(strip, groups, *bytes,
                                      sums + (bytes->row - row) * kStripColumns);
      }
    }
  }

 private:
  const Codes codes_;
  const int64_t stride_, group_chunks_;
};

}  // namespace jaxquant::JQ_ISA
