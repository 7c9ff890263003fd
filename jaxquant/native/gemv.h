// The kernel for few rows. It streams the codes once, and decodes them in registers.
#pragma once

namespace jaxquant::JQ_ISA {

// Computes `Rows` rows of a panel.
template <class Arithmetic, int Rows, class Codes>
void GemvPanel(const Codes& codes, const uint8_t* chunk, int64_t stride, const float* groups,
               const Activations<Arithmetic::kChunkSteps>& x, int64_t row, Floats* results) {
  constexpr int kParts = Codes::kParts;
  constexpr int64_t kPanelChunkBytes = kLanes * Codes::kChunkBytes;
  const int64_t span_chunks = kParts == 1 ? x.span_chunks : 1;
  const int64_t group_spans = kParts == 1 ? x.group_spans : 1;
  const int64_t span_stride = Arithmetic::kInteger ? x.span_stride() : 0;
  const Span* spans = Arithmetic::kInteger ? x.Spans(row, 0) : nullptr;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(chunk) + std::max(kLanes * stride, kStreamAhead);
  const bool is_one_piece = stride == x.chunks * Codes::kChunkBytes;
  Floats total[Rows] = {};
  int64_t index = 0;
  for (int64_t first = 0, spans_left = group_spans; first < x.chunks; first += x.kBlockChunks) {
    const int32_t* steps = x.Steps(row, first);
    for (int64_t left = std::min(x.kBlockChunks, x.chunks - first); left > 0; left -= span_chunks) {
      SpanSums<Arithmetic, Rows, Codes> sums;
      int64_t count = std::min(left, span_chunks);
      do {
        // Many short rows defeat the hardware prefetcher, so fetch a later panel.
        if (is_one_piece) {
          FetchInStreams<kPanelChunkBytes>(ahead);
        } else {
          for (int i = 0; i < kLanes; ++i) Prefetch<2>(chunk, (kBlockSteps + i) * stride);
        }
        sums.AddChunk(InPanel(codes, chunk, stride, index++), chunk, stride, groups,
                      [&](int r, int step) JQ_LAMBDA {
                        const int32_t* value = steps + r * kBlockSteps + step;
                        // Read as a float, it can be broadcast by the instruction that multiplies
                        // it.
                        return Arithmetic::kInteger ? SplatInt(*value)
                                                    : AsInts(Splat(Unaligned<float>(value)));
                      });
        ahead += kPanelChunkBytes, chunk += Codes::kChunkBytes, steps += Arithmetic::kChunkSteps;
      } while (--count);
      sums.AddTo(total, groups, spans, span_stride);
      spans += kParts * span_stride;
      if (--spans_left == 0) spans_left = group_spans, groups += kParts * kGroupFloats;
    }
  }
  Unroll<Rows>([&](auto r) JQ_LAMBDA { results[r] = total[r]; });
}

// One row of a panel, for codes that are faster to widen as they lie than to transpose.
template <class Codes>
Floats DotsAlongDepth(const Codes& codes, const uint8_t* panel, int64_t stride, const float* groups,
                      const Activations<kChunk>& x, int64_t row) {
  constexpr int kTogether = 4;  // Channels that share each load of x.
  constexpr int64_t kBytes = kTogether * Codes::kChunkBytes;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(panel) + std::max(kTogether * stride, kStreamAhead);
  Floats totals[kLanes];
  for (int first = 0; first < kLanes; first += kTogether) {
    Floats total[kTogether] = {};
    const float* scales = groups + first;
    for (int64_t c = 0, spans_left = x.group_spans; c < x.chunks;) {
      const auto* values = reinterpret_cast<const float*>(x.Steps(row, c));
      Floats sums[kTogether][2] = {};
      for (const int64_t end = std::min(x.chunks, c + x.span_chunks); c < end; ++c) {
        FetchInStreams<kBytes>(ahead);
        Unroll<kTogether * kChunkVectors / 2>([&](auto i) JQ_LAMBDA {
          const int channel = i % kTogether, at = i / kTogether * 2 * kLanes;
          Floats w[2];
          codes.AlongDepth(panel + (first + channel) * stride + c * Codes::kChunkBytes, at, w);
          Unroll<2>([&](auto half) JQ_LAMBDA {
            Floats& sum = sums[channel][half];
            sum = MulAdd(w[half], Load(values + at + half * kLanes), sum);
          });
        });
        ahead += kBytes, values += kChunk;
      }
      Unroll<kTogether>([&](auto i) JQ_LAMBDA {
        total[i] = MulAdd(Add(sums[i][0], sums[i][1]), Splat(scales[i]), total[i]);
      });
      if (--spans_left == 0) spans_left = x.group_spans, scales += kGroupFloats;
    }
    std::copy_n(total, kTogether, totals + first);
  }
  return SumEach(totals);
}

// Multiplies one segment of few rows, with whichever kernel suits it. `next` gives the first and
// the end of some channels, or two equal numbers when there are no more.
template <int Steps, class F>
void MultiplyPanels(const Problem& p, const Kernel<Steps>& kernel, const Activations<Steps>& x,
                    const Segment segment, F next) {
  // A copy, since the original may share a cache line with what another thread writes.
  const Weights w = p.w;
  const Scales scales(w, segment.matrix, kernel.levels);
  const Scratch<float> scratch(scales.PanelSize() + scales.StagingSize());
  const bool streams =
      Activations<Steps>::kInteger && segment.rows == 1 && Windows<Steps>::Serve(w);
  Windows<Steps> windows(streams ? Windows<Steps>::Period(w) : 0);
  if (streams) windows.Fill(w, x, segment.first, scales.Undecoded());
  Panels panels(w, segment.matrix);
  float *groups = scratch.data(), *results[kMostGemvRows];
  for (int64_t r = 0; r < segment.rows; ++r) results[r] = p.result(segment.first + r);
  const SecondByteList<Steps> second_bytes = x.SecondBytesOf(segment.first, segment.rows);
  const int parts = w.parts();

  for (int64_t channel, end; std::tie(channel, end) = next(), channel < end;) {
    for (; channel < end; channel += kLanes) {
      Floats totals[kMostGemvRows];
      const uint8_t* panel = panels.At(channel);
      Scales::Channels stored{};
      if (streams) {
        stored = scales.DecodeChannels(channel, groups);
        totals[0] = kernel.StreamPanel(panel, stored.scales, stored.biases, windows);
      } else {
        scales.DecodePanel(channel, groups + scales.PanelSize(), groups);
        kernel.MultiplyPanel(panel, groups, x, segment.first, segment.rows, totals);
      }
      for (const auto* bytes : second_bytes) {
        Ints dots[2];
        kernel.DotSecondBytes(panel, *bytes, dots);
        Floats& total = totals[bytes->row - segment.first];
        for (int part = 0; part < parts; ++part) {
          float gathered[kGroupFloats];
          if (streams) scales.GatherGroup(stored, bytes->group + part, gathered);
          const float* group = streams ? gathered : groups + (bytes->group + part) * kGroupFloats;
          total = AddSpan(total, dots[part], group, bytes->parts[part]);
        }
      }
      for (int64_t r = 0; r < segment.rows; ++r) {
        StoreUpTo(results[r] + channel, totals[r], w.channels - channel);
      }
    }
  }
}

template <int Steps>
void Gemv(const Problem& p, const Kernel<Steps>& kernel, const std::vector<Segment>& segments,
          const Activations<Steps>& x, const Workers& workers) {
  constexpr int64_t kTaskBytes = 24 << 10;
  const Weights& w = p.w;
  const int64_t channels = w.channels, row_bytes = w.row_bytes();
  const int64_t task_channels = CeilDiv(kTaskBytes, kLanes * row_bytes) * kLanes;
  const int64_t tasks = CeilDiv(channels, task_channels), count = segments.size();

  AfterJob after_job = kWait;
  if (count == 1 && w.interleaved == 1) {
    const int64_t matrix = segments[0].matrix;
    const int64_t scale_rows = w.per_tensor ? 1 : channels;
    const int64_t scale_bytes = scale_rows * w.scale_width() * SizeOf(w.scales.type);
    after_job.weight = w.rows(matrix);
    ReadAhead::Record(w.rows(matrix), channels * row_bytes,
                      static_cast<const char*>(w.scales.data) + matrix * scale_bytes, scale_bytes);
  }

  Share(workers, count * tasks, after_job, [&](Tasks& own) {
    for (int64_t task = own.Next(); task >= 0;) {
      const int64_t index = task / tasks;
      int64_t end = -1;
      MultiplyPanels(p, kernel, x, segments[index], [&]() -> std::pair<int64_t, int64_t> {
        if (end >= 0) task = own.Next();
        if (task < 0 || task / tasks != index) return {0, 0};
        const int64_t first = task % tasks * task_channels;
        if (first != end) FetchStart(w.rows(segments[index].matrix) + first * w.stride());
        end = std::min(channels, first + task_channels);
        return {first, end};
      });
    }
  });
}

}  // namespace jaxquant::JQ_ISA
