// Attention for a prompt. Each row has a lane of its own, so the softmax sums nothing across lanes.
// Both products are therefore transposed: keys @ queries.T, and values.T @ weights.T.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kManyRowsKeys = 64;
static_assert(kMostTileRows * kManyRowsKeys <= kMostBlockScores);

// The left operand of a `BlockProduct`: a block of keys as [key][depth], or values as [depth][key].
class StagedBlock {
 public:
  StagedBlock(CacheReader& cache, bool along_keys, bool in_pairs)
      : stride(along_keys ? kManyRowsKeys : cache.depth),
        cache_(cache),
        along_keys_(along_keys),
        in_pairs_(in_pairs),
        steps_(kManyRowsKeys * cache.depth) {}

  // It reads each block only once, however many tiles ask for it.
  const float* Of(const KeyBlock& block) {
    if (block.first == first_) return steps_.data();
    first_ = block.first;
    FloatLines in = cache_.InFloats(block.first, block.count);
    float* const out = steps_.data();
    int64_t lines = RoundUp(block.count, kChunk), length = cache_.depth;
    if (along_keys_) std::swap(lines, length);
    if (cache_.runs_along_keys != along_keys_) {
      Transpose(in.data, in.stride, length, lines, out, stride);
      if (!in_pairs_) return out;
      in = {out, stride, 0};
    }
    for (int64_t i = 0; i < lines; ++i) {
      const float* line = in.data + i * in.stride;
      if (in_pairs_) {
        RoundLine(line, length, out + i * stride);
      } else {
        for (int64_t j = 0; j < length; j += kLanes) Store(out + i * stride + j, Load(line + j));
      }
    }
    return out;
  }

  const int64_t stride;

 private:
  CacheReader& cache_;
  const bool along_keys_, in_pairs_;
  int64_t first_ = -1;
  Scratch<float> steps_;
};

// The running softmax of up to kMostTileRows rows. Its arrays are [...][kMostTileRows].
class RowTile {
 public:
  RowTile(const Attention& a, int64_t first, int64_t rows, const BlockMultiplier& multiply)
      : steps(a, first, rows, /*keys_in_lanes=*/false, kMostTileRows),
        a_(a),
        multiply_(multiply),
        first_(first),
        rows_(rows),
        lanes_(RoundUp(rows, 2 * kLanes)),
        key_depth_(RoundUp(a.keys.depth, kChunk)),
        value_depth_(RoundUp(a.values.depth, kTileSide)),
        queries_(key_depth_ * kMostTileRows),
        sums_(value_depth_ * kMostTileRows) {
    const Scratch<float> by_row(kLanes * key_depth_);
    const int64_t length = multiply.takes_pairs() ? key_depth_ / 2 : key_depth_;
    Ints largest = {};
    for (int64_t r = 0; r < lanes_; ++r) {
      float* query = by_row.data() + r % kLanes * key_depth_;
      ReadQuery(a, first + std::min(r, rows - 1), key_depth_, query);
      for (int64_t i = 0; i < key_depth_; i += kLanes) {
        largest = Max(largest, MagnitudeBits(Load(query + i)));
      }
      if (multiply.takes_pairs()) RoundLine(query, key_depth_, query);
      if (r % kLanes < kLanes - 1) continue;
      Transpose(by_row.data(), key_depth_, kLanes, length, queries_.data() + r + 1 - kLanes,
                kMostTileRows);
    }
    query_bound = 1.1f * a.keys.depth * LargestMagnitude(largest);  // With room for rounding.
    Restart();
  }

  void Restart() {
    std::fill_n(largest_, kMostTileRows, -FLT_MAX);
    std::fill_n(totals_, kMostTileRows, 0.0f);
    std::fill_n(sums_.data(), value_depth_ * kMostTileRows, 0.0f);
    skipped = -INFINITY;
  }

  void Attend(const KeyBlock& block, StagedBlock& keys, StagedBlock& values) {
    alignas(kCacheLine) float scores[kManyRowsKeys * kMostTileRows];
    const bool in_pairs = multiply_.takes_pairs();
    const int64_t count = RoundUp(block.count, kChunk);
    multiply_({keys.Of(block), queries_.data(), scores, keys.stride, kMostTileRows, kMostTileRows,
               count, lanes_, in_pairs ? key_depth_ / 2 : a_.keys.depth, false});
    steps.Apply(block, scores);
    for (int64_t lane = 0; lane < lanes_; lane += kLanes) {
      in_pairs ? Weigh<true>(scores + lane, count, lane) : Weigh<false>(scores + lane, count, lane);
    }
    multiply_({values.Of(block), scores, sums_.data(), values.stride, kMostTileRows, kMostTileRows,
               value_depth_, lanes_, in_pairs ? count / 2 : block.count, true});
  }

  bool SkippedNoWeight() const {
    return std::all_of(largest_, largest_ + rows_,
                       [&](float largest) { return IsNegligible(skipped, largest); });
  }

  void Write() const {
    const Scratch<float> by_row(4 * value_depth_);
    for (int64_t r = 0; r < rows_; ++r) {
      if (r % 4 == 0) {
        Transpose(sums_.data() + r, kMostTileRows, value_depth_, 4, by_row.data(), value_depth_);
      }
      WriteResult(a_, first_ + r, by_row.data() + r % 4 * value_depth_, totals_[r]);
    }
  }

  const ScoreSteps steps;
  float query_bound;  // Times the largest magnitude among some keys, it bounds their products.
  float skipped;      // A bound on the scores that were left out.

 private:
  // Turns one vector of rows from scores to weights, in place.
  template <bool InPairs>
  JQ_INLINE void Weigh(float* scores, int64_t count, int64_t lane) {
    const auto at = [&](int64_t key) JQ_LAMBDA { return scores + key * kMostTileRows; };
    Floats largest = Load(largest_ + lane), most[] = {largest, largest, largest, largest};
    for (int64_t key = 0; key < count; key += 4) {
      Unroll<4>([&](auto i) JQ_LAMBDA { most[i] = Max(most[i], Load(at(key + i))); });
    }
    const Floats raised = Max(Max(most[0], most[1]), Max(most[2], most[3]));
    Floats total = Load(totals_ + lane);
    // Weights may grow well past 1, so the sums seldom need scaling again.
    if (!(LargestMagnitude(MagnitudeBits(Sub(raised, largest))) < 8)) {
      const Floats gain = Exp(Sub(largest, raised));
      float* sums = sums_.data() + lane;
      for (int64_t i = value_depth_; i > 0; --i, sums += kMostTileRows) {
        Store(sums, Mul(Load(sums), gain));
      }
      total = Mul(total, gain), largest = raised;
      Store(largest_ + lane, largest);
    }
    for (int64_t run = 0; run < count; run += 2 * kLanes) {
      Floats sum = {};
      for (int64_t key = run; key < run + kLanes; ++key) {
        const Floats low = Exp(Sub(Load(at(key)), largest));
        const Floats high = Exp(Sub(Load(at(key + kLanes)), largest));
        sum = Add(sum, Add(low, high));
        if constexpr (InPairs) {
          Store(at(key - run / 2), RoundToPairs(low, high));
        } else {
          Store(at(key), low), Store(at(key + kLanes), high);
        }
      }
      total = Add(total, sum);
    }
    Store(totals_ + lane, total);
  }

  const Attention& a_;
  const BlockMultiplier& multiply_;
  const int64_t first_, rows_, lanes_, key_depth_, value_depth_;
  float largest_[kMostTileRows], totals_[kMostTileRows];  // Of the scores, and of their weights.
  Scratch<float> queries_, sums_;
};

// The tiles are of one head, and share each block that is read.
inline void SweepKeys(const Attention& a, int64_t head, const std::vector<RowTile*>& tiles,
                      bool may_skip, bool in_pairs) {
  CacheReader keys(a, a.keys, head, kManyRowsKeys), values(a, a.values, head, kManyRowsKeys);
  StagedBlock staged_keys(keys, false, in_pairs), staged_values(values, true, in_pairs);
  const bool needs_bound = may_skip && ScoreSteps::AddToScores(a);
  for (int64_t first = 0; first < a.key_count; first += kManyRowsKeys) {
    const int64_t count = std::min(kManyRowsKeys, a.key_count - first);
    const float key_bound =
        needs_bound ? keys.Largest(keys.InFloats(first, count), count) : INFINITY;
    // A value that is not finite spoils the result even where its weight is zero.
    std::optional<bool> is_finite;
    for (RowTile* tile : tiles) {
      const KeyBlock block = tile->steps.Plan(first, count, tile->query_bound * key_bound);
      if (may_skip && block.is_hidden() && !is_finite) is_finite = values.IsFinite(first, count);
      if (may_skip && block.is_hidden() && *is_finite) {
        tile->skipped = std::max(tile->skipped, block.bound);
      } else {
        tile->Attend(block, staged_keys, staged_values);
      }
    }
  }
}

inline void AttendManyRows(const Attention& a, const Workers& workers) {
  constexpr int64_t kMostTiles = 4, kLeastTasksPerWorker = 4;
  const int64_t head_tiles = CeilDiv(a.rows, kMostTileRows);
  const int64_t wanted = a.heads * head_tiles / (kLeastTasksPerWorker * workers.count);
  const int64_t task_rows = std::clamp<int64_t>(wanted, 1, kMostTiles) * kMostTileRows;
  const int64_t head_tasks = CeilDiv(a.rows, task_rows);
  ParallelFor(workers, a.heads * head_tasks, kLeave, [&](int64_t task) {
    // Under a causal mask the last rows take longest, so they go first.
    const int64_t head = task / head_tasks,
                  first = (head_tasks - 1 - task % head_tasks) * task_rows;
    const BlockMultiplier multiply(a.unit);
    std::vector<std::unique_ptr<RowTile>> tiles;
    std::vector<RowTile*> open;
    for (int64_t r = first; r < std::min(a.rows, first + task_rows); r += kMostTileRows) {
      const int64_t rows = std::min(kMostTileRows, a.rows - r);
      tiles.push_back(std::make_unique<RowTile>(a, head * a.rows + r, rows, multiply));
      open.push_back(tiles.back().get());
    }
    SweepKeys(a, head, open, /*may_skip=*/true, multiply.takes_pairs());
    open.clear();
    for (const auto& tile : tiles) {
      if (!tile->SkippedNoWeight()) tile->Restart(), open.push_back(tile.get());
    }
    if (!open.empty()) SweepKeys(a, head, open, /*may_skip=*/false, multiply.takes_pairs());
    for (const auto& tile : tiles) tile->Write();
  });
}

}  // namespace jaxquant::JQ_ISA
