// Attention for the few rows of a decoding step. It reads the cache once, where it lies, and the
// workers share out its keys.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kMostFewRows = 16, kFewRowsKeys = 256;
static_assert(kMostFewRows * kFewRowsKeys <= kMostBlockScores);

// A product of x[rows][...] with some lines, of which kLanes divides the count and kChunk the
// length.
struct ThinProduct {
  const float* x;
  float* out;
  int64_t x_stride, out_stride, lines, length;
  const float* gains;  // For each line, or null.
};

// Adds the sum over j of x[r][j] * lines[i][j] to out[r][i].
template <int Rows, class Lines>
void AddDotsWithLines(const Lines lines, const ThinProduct p) {
  constexpr int kTogether = kLanes / 4;  // Lines that share each load of x.
  for (int64_t first = 0; first < p.lines; first += kLanes) {
    Floats totals[Rows][kLanes];
    for (int line = 0; line < kLanes; line += kTogether) {
      Floats sums[Rows][kTogether] = {};
      for (int64_t j = 0; j < p.length; j += 2 * kLanes) {
        Unroll<kTogether>([&](auto i) JQ_LAMBDA {
          Floats v[2];
          lines.Load(first + line + i, j, v);
          Unroll<2 * Rows>([&](auto k) JQ_LAMBDA {
            const Floats x = Load(p.x + k % Rows * p.x_stride + j + k / Rows * kLanes);
            sums[k % Rows][i] = MulAdd(v[k / Rows], x, sums[k % Rows][i]);
          });
        });
      }
      Unroll<Rows * kTogether>([&](auto k) JQ_LAMBDA {
        totals[k / kTogether][line + k % kTogether] = sums[k / kTogether][k % kTogether];
      });
    }
    const Floats gains = p.gains ? Load(p.gains + first) : Splat(1);
    for (int r = 0; r < Rows; ++r) {
      float* out = p.out + r * p.out_stride + first;
      Store(out, MulAdd(SumEach(totals[r]), gains, Load(out)));
    }
  }
}

template <int Rows, int Pairs, class Lines>
JQ_INLINE void AddWeightedColumns(const Lines& lines, const ThinProduct& p, int64_t column) {
  Floats sums[Rows][2 * Pairs] = {};
  for (int64_t i = 0; i < p.lines; ++i) {
    Unroll<Pairs>([&](auto pair) JQ_LAMBDA {
      Floats v[2];
      lines.Load(i, column + pair * 2 * kLanes, v);
      Unroll<2 * Rows>([&](auto k) JQ_LAMBDA {
        Floats& sum = sums[k / 2][2 * pair + k % 2];
        sum = MulAdd(v[k % 2], Splat(p.x[k / 2 * p.x_stride + i]), sum);
      });
    });
  }
  Unroll<Rows * 2 * Pairs>([&](auto k) JQ_LAMBDA {
    float* out = p.out + k % Rows * p.out_stride + column + k / Rows * kLanes;
    Store(out, Add(Load(out), sums[k % Rows][k / Rows]));
  });
}

// Adds the sum over i of x[r][i] * lines[i][j] to out[r][j].
template <int Rows, class Lines>
void AddWeightedLines(const Lines lines, ThinProduct p) {
  alignas(kCacheLine) float scaled[Rows][kFewRowsKeys];
  if (p.gains) {
    for (int r = 0; r < Rows; ++r) {
      for (int64_t i = 0; i < p.lines; i += kLanes) {
        Store(scaled[r] + i, Mul(Load(p.x + r * p.x_stride + i), Load(p.gains + i)));
      }
    }
    p.x = scaled[0], p.x_stride = kFewRowsKeys;
  }
  int64_t column = 0;
  if constexpr (kLanes == 16 || Rows <= 2) {  // So many sums fit in the registers.
    for (; column + 4 * kLanes <= p.length; column += 4 * kLanes) {
      AddWeightedColumns<Rows, 2>(lines, p, column);
    }
  }
  for (; column < p.length; column += 2 * kLanes) AddWeightedColumns<Rows, 1>(lines, p, column);
}

// Multiplies x by a block of the cache, and adds to `out`. It sums over the keys or the depth.
inline void MultiplyCache(CacheReader& cache, const KeyBlock& block, bool sums_keys, int64_t rows,
                          ThinProduct p) {
  // Lines along the keys are long, so that they stream from memory. Others are few, to stay in L1.
  const int64_t most_keys = cache.runs_along_keys ? kFewRowsKeys : 128;
  const bool sums_along_lines = sums_keys == cache.runs_along_keys;
  for (int64_t done = 0; done < block.count; done += most_keys) {
    const int64_t count = std::min(most_keys, block.count - done);
    cache.WithLines(block.first + done, count, [&](const auto& lines, Columns columns) JQ_LAMBDA {
      p.lines = RoundUp(count, kChunk), p.length = columns.count, p.gains = columns.gains;
      if (cache.runs_along_keys) std::swap(p.lines, p.length);
      for (int64_t r = 0; r < rows; r += 4) {
        ThinProduct own = p;
        own.x += r * p.x_stride + (sums_keys ? done : columns.first);
        own.out += r * p.out_stride + (sums_keys ? columns.first : done);
        WithConstant<4>(rows - r, [&](auto together) JQ_LAMBDA {
          constexpr int kRows = decltype(together)::value;
          sums_along_lines ? AddDotsWithLines<kRows>(lines, own)
                           : AddWeightedLines<kRows>(lines, own);
        });
      }
    });
  }
}

// The running softmax of one head's rows, over some of its keys.
struct PartialSoftmax {
  float largest[kMostFewRows], totals[kMostFewRows];  // Of the scores, and of their weights.
  float skipped;                                      // A bound on the scores that were left out.
  float* sums;                                        // [rows][depth]

  // Makes the weights of a row relative to a score that may be larger than the largest so far.
  void Raise(int64_t row, float score, int64_t depth) {
    if (!(score > largest[row])) return;
    const Floats gain = Exp(Splat(largest[row] - score));
    largest[row] = score, totals[row] *= FirstLane(gain);
    float* own = sums + row * depth;
    for (int64_t i = 0; i < depth; i += kLanes) Store(own + i, Mul(Load(own + i), gain));
  }
};

inline void AttendToKeys(const Attention& a, int64_t head, int64_t first, int64_t end,
                         bool may_skip, PartialSoftmax& out) {
  CacheReader keys(a, a.keys, head, kFewRowsKeys), values(a, a.values, head, kFewRowsKeys);
  const int64_t rows = a.rows;
  const ScoreSteps steps(a, head * rows, rows, /*keys_in_lanes=*/true, kFewRowsKeys);
  const Scratch<float> queries(rows * keys.depth), scores(rows * kFewRowsKeys);
  for (int64_t r = 0; r < rows; ++r) {
    ReadQuery(a, head * rows + r, keys.depth, queries.data() + r * keys.depth);
    out.largest[r] = -FLT_MAX, out.totals[r] = 0;
  }
  std::fill_n(out.sums, rows * values.depth, 0.0f);
  out.skipped = -INFINITY;

  for (; first < end; first += kFewRowsKeys) {
    const KeyBlock block = steps.Plan(first, std::min(kFewRowsKeys, end - first), INFINITY);
    if (may_skip && block.is_hidden() && values.IsFinite(first, block.count)) {
      out.skipped = std::max(out.skipped, block.bound);
      continue;
    }
    std::fill_n(scores.data(), rows * kFewRowsKeys, 0.0f);
    MultiplyCache(keys, block, false, rows,
                  {queries.data(), scores.data(), keys.depth, kFewRowsKeys, 0, 0, nullptr});
    steps.Apply(block, scores.data());
    const int64_t count = RoundUp(block.count, kChunk);
    for (int64_t r = 0; r < rows; ++r) {
      float* own = scores.data() + r * kFewRowsKeys;
      Floats largest = Splat(-INFINITY), total = {};
      for (int64_t i = 0; i < count; i += kLanes) largest = Max(largest, Load(own + i));
      out.Raise(r, MaxOfLanes(largest), values.depth);
      largest = Splat(out.largest[r]);
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats weights = Exp(Sub(Load(own + i), largest));
        Store(own + i, weights);
        total = Add(total, weights);
      }
      out.totals[r] += SumOfLanes(total);
    }
    MultiplyCache(values, block, true, rows,
                  {scores.data(), out.sums, kFewRowsKeys, values.depth, 0, 0, nullptr});
  }
}

// Adds the later parts of a head to its first. Returns whether what they skipped has no weight.
inline bool MergeParts(const Attention& a, PartialSoftmax* parts, int64_t count, int64_t depth) {
  PartialSoftmax& whole = parts[0];
  for (PartialSoftmax* part = parts + 1; part < parts + count; ++part) {
    whole.skipped = std::max(whole.skipped, part->skipped);
    for (int64_t r = 0; r < a.rows; ++r) {
      whole.Raise(r, part->largest[r], depth);
      part->Raise(r, whole.largest[r], depth);
      whole.totals[r] += part->totals[r];
    }
    for (int64_t i = 0; i < a.rows * depth; i += kLanes) {
      Store(whole.sums + i, Add(Load(whole.sums + i), Load(part->sums + i)));
    }
  }
  return std::all_of(whole.largest, whole.largest + a.rows,
                     [&](float largest) { return IsNegligible(whole.skipped, largest); });
}

// How the keys are cut depends only on the shapes, so the result is the same on any threads.
inline void AttendFewRows(const Attention& a, const Workers& workers) {
  constexpr int64_t kLeastTasks = 24, kLeastKeys = 2 * kFewRowsKeys;
  const int64_t part_keys =
      RoundUp(CeilDiv(a.key_count, CeilDiv(kLeastTasks, a.heads)), kLeastKeys);
  const int64_t count = CeilDiv(a.key_count, part_keys), depth = RoundUp(a.values.depth, kChunk);
  const auto finish = [&](int64_t head, PartialSoftmax* parts) {
    if (!MergeParts(a, parts, count, depth)) AttendToKeys(a, head, 0, a.key_count, false, *parts);
    for (int64_t r = 0; r < a.rows; ++r) {
      WriteResult(a, head * a.rows + r, parts->sums + r * depth, parts->totals[r]);
    }
  };
  if (count == 1) {
    return ParallelFor(workers, a.heads, kWait, [&](int64_t head) {
      const Scratch<float> sums(a.rows * depth);
      PartialSoftmax whole{{}, {}, 0, sums.data()};
      AttendToKeys(a, head, 0, a.key_count, true, whole);
      finish(head, &whole);
    });
  }
  std::vector<PartialSoftmax> parts(a.heads * count);
  const Scratch<float> sums(parts.size() * a.rows * depth);
  ParallelFor(workers, parts.size(), kWait, [&](int64_t task) {
    const int64_t first = task % count * part_keys, end = std::min(a.key_count, first + part_keys);
    parts[task].sums = sums.data() + task * a.rows * depth;
    AttendToKeys(a, task / count, first, end, true, parts[task]);
  });
  for (int64_t head = 0; head < a.heads; ++head) finish(head, &parts[head * count]);
}

}  // namespace jaxquant::JQ_ISA
