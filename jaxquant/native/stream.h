// One row of activations in int8 compute, which is how a language model decodes.
//
// A panel's codes lie in one piece, so this kernel reads them as a single stream, with a chunk in
// each lane and not a channel. Neither codes nor scales are then gathered from many rows. Such a
// "window" of kLanes chunks may hold the end of one channel and the start of the next.
#pragma once

namespace jaxquant::JQ_ISA {

// What each lane of a window meets. The pattern repeats when a window and a channel end together.
template <int Steps>
struct Window {
  struct Part {
    Floats scale, sum;  // As in Span. A span's whole sum goes to its first chunk.
    Floats bias;        // The sum times the levels' offset from their values.
    Ints group;         // Counted from the window's first.
  };

  Ints steps[Steps];
  Part parts[2];
  Ints is_first_channel;
  Ints continues_run;  // Of a trellis.
  int64_t groups;      // From its first group to the next window's.
  bool ends_channel;
};

template <int Steps>
class Windows {
 public:
  // A window may span only two channels, and a period of them should stay in cache.
  static bool Serve(const Weights& w) {
    if (w.interleaved > 1) return false;
    if (w.parts() == 2 && w.groups % 2) return false;  // Its last half chunk has no scale.
    return w.chunks() >= kLanes && Period(w) * sizeof(Window<Steps>) <= (64 << 10);
  }

  static int64_t Period(const Weights& w) { return w.chunks() / std::gcd(w.chunks(), kLanes); }

  explicit Windows(int64_t count) : count_(count), windows_(count) {}

  void Fill(const Weights& w, const Activations<Steps>& x, int64_t row, Levels levels) {
    // These have an item for each chunk of a channel, and then for the start of the next.
    const int64_t length = x.chunks + kLanes, parts = w.parts();
    const Scratch<int32_t> steps(length * Steps), groups(length);
    const Scratch<Span> spans(parts * length);
    const int64_t group_chunks = w.group_chunks();
    int64_t c = 0;
    for (int64_t span = 0; c < x.chunks; ++span) {
      const int64_t first = c, end = std::min(x.chunks, c + x.span_chunks);
      for (const int64_t group = c / group_chunks * parts; c < end; ++c) {
        std::memcpy(steps.data() + c * Steps, x.Steps(row, c), Steps * sizeof(int32_t));
        groups.data()[c] = group;
        for (int64_t part = 0; part < parts; ++part) {
          const Span own = *x.Spans(row, span * parts + part);
          spans.data()[part * length + c] = {own.scale, c == first ? own.sum : 0};
        }
      }
    }
    std::copy_n(steps.data(), kLanes * Steps, steps.data() + c * Steps);
    for (int64_t i = 0; i < kLanes; ++i) groups.data()[c + i] = groups.data()[i] + w.groups;
    for (Span* part = spans.data(); part < spans.data() + parts * length; part += length) {
      std::copy_n(part, kLanes, part + c);
    }

    const Ints chunk = ByLane(ConsecutiveChunks<0>::ChunkOfLane);
    for (int64_t i = 0, first = 0; i < count_; ++i) {
      Window<Steps>& window = windows_.data()[i];
      Unroll<Steps / 4>([&](auto j) JQ_LAMBDA {
        Ints words[4];
        LoadTransposed(steps.data() + first * Steps + 4 * j, ConsecutiveChunks<4 * Steps>(), words);
        std::copy_n(words, 4, window.steps + 4 * j);
      });
      const int32_t* group = groups.data() + first;
      const Ints own_groups = AsInts(LookUpFloats({AsFloats(LoadInts(group))}, chunk));
      for (int part = 0; part < parts; ++part) {
        const float* pairs = &spans.data()[part * length + first].scale;
        const Floats table[] = {Load(pairs), Load(pairs + kLanes)};
        const Floats sum = LookUpFloats(table, Add(Add(chunk, chunk), SplatInt(1)));
        window.parts[part] = {Mul(LookUpFloats(table, Add(chunk, chunk)), Splat(levels.unit)), sum,
                              Mul(sum, Splat((levels.lowered_by - levels.zero) * levels.unit)),
                              Add(own_groups, SplatInt(part - group[0]))};
      }
      const Ints is_in_first = ShiftRight(Add(chunk, SplatInt(first - x.chunks)), 31);
      window.is_first_channel = Add(Xor(is_in_first, SplatInt(-1)), SplatInt(1));  // Negated.
      if (w.is_trellis) {
        window.continues_run = ByLane([&](int lane) JQ_LAMBDA {
          const int64_t index = first + ConsecutiveChunks<0>::ChunkOfLane(lane);
          return (index < x.chunks ? index : index - x.chunks) % kRunChunks ? -1 : 0;
        });
      }
      window.groups = group[kLanes] - group[0];
      window.ends_channel = first + kLanes >= x.chunks;
      first += window.ends_channel ? kLanes - x.chunks : kLanes;
    }
  }

  const Window<Steps>* begin() const { return windows_.data(); }
  const Window<Steps>* end() const { return windows_.data() + count_; }

 private:
  const int64_t count_;
  const Scratch<Window<Steps>> windows_;
};

// The reader for a window. `last` carries the lowest planes from one window to the next.
template <class Codes, int Steps>
JQ_INLINE decltype(auto) InWindow(const Codes& codes, const uint8_t* chunk,
                                  const Window<Steps>& window, [[maybe_unused]] Floats& last) {
  if constexpr (Codes::kNeedsChunkBefore) {
    using Chunks = ConsecutiveChunks<Codes::kChunkBytes>;
    const Ints lanes_before = ByLane([](int lane) {
      const int own = Chunks::ChunkOfLane(lane);
      return own ? Chunks::LaneOfChunk(own - 1) : kLanes + Chunks::LaneOfChunk(kLanes - 1);
    });
    const Floats planes[] = {AsFloats(Codes::LowestPlane(chunk, Chunks())), last};
    last = planes[0];
    return codes.After(And(AsInts(LookUpFloats(planes, lanes_before)), window.continues_run));
  } else {
    return codes;
  }
}

// The results of one panel. `scales` and `biases` are from Scales::DecodeChannels.
template <class Arithmetic, class Codes>
Floats StreamPanel(const Codes& codes, const uint8_t* chunk, const float* scales,
                   const float* biases, const Windows<Arithmetic::kChunkSteps>& windows) {
  constexpr int kParts = Codes::kParts;
  const auto look_up = [&](const float* values, Ints group) JQ_LAMBDA {
    Floats table[kParts];
    Unroll<kParts>([&](auto i) JQ_LAMBDA { table[i] = Load(values + i * kLanes); });
    return LookUpFloats(table, group);
  };
  Floats channels[kLanes], total = {}, last = {};
  int64_t group = 0;
  for (Floats* channel = channels; channel < channels + kLanes;) {
    for (const auto& window : windows) {
      FetchInStreams<kLanes * Codes::kChunkBytes>(uintptr_t(chunk) + kStreamAhead);
      SpanSums<Arithmetic, 1, Codes, /*Latency=*/2> sums;
      sums.AddChunk(InWindow(codes, chunk, window, last), chunk,
                    ConsecutiveChunks<Codes::kChunkBytes>(), nullptr,
                    [&](int, int step) JQ_LAMBDA { return window.steps[step]; });
      Floats y = {};
      Unroll<kParts>([&](auto i) JQ_LAMBDA {
        const auto& part = window.parts[i];
        const Floats dots = MulAdd(ToFloats(sums.Total(i, 0)), part.scale, part.bias);
        Floats own = Mul(dots, look_up(scales + group, part.group));
        if (biases) own = MulAdd(part.sum, look_up(biases + group, part.group), own);
        y = i ? Add(y, own) : own;
      });
      if (window.ends_channel) {  // Masks, since a NaN must not reach the other channel.
        const Ints first = And(AsInts(y), window.is_first_channel);
        *channel++ = Add(total, AsFloats(first));
        total = AsFloats(Xor(AsInts(y), first));
      } else {
        total = Add(total, y);
      }
      chunk += kLanes * Codes::kChunkBytes, group += window.groups;
    }
  }
  return SumEach(channels);
}

}  // namespace jaxquant::JQ_ISA
