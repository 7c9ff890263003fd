// Finds the levels of a trellis, as rounding/beam_search.py does.
//
// A path stays in its slot if its better child goes on, so only the few whose other child goes on
// too are copied. Its errors reach the next few weights at once, and later ones stage by stage.
#include <cmath>

#include "plain_loops.h"
#include "trellis_hash.h"

namespace jaxquant {
namespace {

constexpr int kPaths = 64, kStage = 16, kStages = kTrellisRun / kStage, kRowsInTask = 4;
constexpr int kNeighbourCount = 2 * kTrellisZero << kDitherBits;

// The compiler cuts it into whatever vectors the CPU has.
using Stage = float __attribute__((vector_size(kStage * sizeof(float)), aligned(4), may_alias));

JQ_ALWAYS_INLINE const Stage& StageAt(const float* p) { return *reinterpret_cast<const Stage*>(p); }

JQ_ALWAYS_INLINE int32_t Dither(uint32_t lowest, uint32_t before, int place) {
  int32_t dither = 0;
  for (int b = 0; b < kDitherBits; ++b) {
    const uint32_t m = kDitherMultipliers[b];
    dither |= ((lowest * m + ((before >> 16) * m >> 16)) >> place & 1) << b;
  }
  return dither ^ 1 << (kDitherBits - 1);
}

// Bit i is is_in(i).
template <class F>
JQ_ALWAYS_INLINE uint64_t PathsWhere(F is_in) {
  uint32_t low = 0, high = 0;
  for (int i = 0; i < 32; ++i) {
    low |= uint32_t{is_in(i)} << i;
    high |= uint32_t{is_in(32 + i)} << i;
  }
  return uint64_t{high} << 32 | low;
}

struct Row {
  const float *aims, *scales, *feedback, *costs;
  const int32_t* neighbours;
  int64_t length;
};

class alignas(64) Beam {
 public:
  JQ_ALWAYS_INLINE explicit Beam(const Row& run) : run_(run) {}

  // Searches the first `stages`.
  JQ_ALWAYS_INLINE void Search(int stages, uint8_t* levels, int8_t* values) {
    for (int stage = 0; stage < stages; ++stage) {
      StartStage(stage);
      for (int position = stage * kStage; position < (stage + 1) * kStage; ++position) {
        TryChildren(position);
        position < kDoublings ? Double(position) : KeepBest(position);
        FeedForward(position);
      }
    }
    int path = std::min_element(totals_, totals_ + kPaths) - totals_;
    for (int stage = stages - 1; stage >= 0; path = origins_[stage--][path]) {
      for (int i = 0; i < kStage; ++i) values[stage * kStage + i] = stages_[stage][path][i];
    }
    FindLevels(values, stages * kStage, levels);
  }

 private:
  static constexpr int kDoublings = 6;
  static_assert(1 << kDoublings == kPaths);

  // Gives each path its targets. Paths share most of their past, whose part is summed only once.
  JQ_ALWAYS_INLINE void StartStage(int stage) {
    uint64_t alive[kStages] = {}, later = ~uint64_t{0};
    for (int s = stage - 1; s >= 0; --s) {
      alive[s] = std::exchange(later, 0);
      for (uint64_t left = alive[s]; left; left &= left - 1) {
        later |= uint64_t{1} << origins_[s][__builtin_ctzll(left)];
      }
    }
    Stage *sums = stages_[stage], *earlier = spare_;
    if (stage % 2) std::swap(sums, earlier);  // So that the last sums land in this stage.
    for (int path = 0; path < kPaths; ++path) sums[path] = Stage{};
    for (int s = 0; s < stage; ++s) {
      std::swap(sums, earlier);
      const float* feedback = run_.feedback + (s * run_.length + stage) * kStage;
      for (uint64_t left = alive[s]; left; left &= left - 1) {
        const int path = __builtin_ctzll(left);
        const Stage rounded = stages_[s][path] * StageAt(run_.scales + s * kStage);
        Stage sum = earlier[origins_[s][path]];
        for (int i = 0; i < kStage; ++i) sum += rounded[i] * StageAt(feedback + i * run_.length);
        sums[path] = sum;
      }
    }
    for (int path = 0; path < kPaths; ++path) {
      sums[path] = StageAt(run_.aims + stage * kStage) - sums[path];
      targets_[path] = sums[path][0];
      origins_[stage][path] = path;
    }
    if (stage * kStage % kChunk) return;
    std::copy_n(lowest_, kPaths, before_);
    std::fill_n(lowest_, kPaths, 0);
  }

  // Each path takes its better child, and notes the other.
  JQ_ALWAYS_INLINE void TryChildren(int position) {
    const float scale = run_.scales[position], cost = run_.costs[position];
    const float inverse = scale == 0 ? 1 : 1 / scale;
    const int32_t* neighbours = run_.neighbours;
    const int place = position % kChunk;
    int32_t pairs[kPaths];
    for (int path = 0; path < kPaths; ++path) {
      const float above = targets_[path] * inverse + kTrellisZero;
      // In this order, a NaN becomes zero.
      const int32_t below = std::min<float>(2 * kTrellisZero - 1, std::max(0.0f, above));
      pairs[path] = below << kDitherBits | Dither(lowest_[path], before_[path], place);
    }
    for (int path = 0; path < kPaths; ++path) pairs[path] = neighbours[pairs[path]];
    for (int path = 0; path < kPaths; ++path) {
      const float lower = (pairs[path] & 127) - kTrellisZero;
      const float upper = (pairs[path] >> 8 & 127) - kTrellisZero;
      const float under = targets_[path] - lower * scale, over = targets_[path] - upper * scale;
      const float if_lower = totals_[path] + cost * (under * under);
      const float if_upper = totals_[path] + cost * (over * over);
      const bool is_upper = if_upper < if_lower;
      totals_[path] = is_upper ? if_upper : if_lower;
      other_totals_[path] = is_upper ? if_lower : if_upper;
      values_[path] = is_upper ? upper : lower;
      other_values_[path] = is_upper ? lower : upper;
      lowest_[path] |= uint32_t((pairs[path] >> 16 ^ is_upper) & 1) << place;
    }
  }

  JQ_ALWAYS_INLINE void Branch(int from, int to, int position) {
    const int stage = position / kStage;
    totals_[to] = other_totals_[from], values_[to] = other_values_[from];
    lowest_[to] = lowest_[from] ^ uint32_t { 1 } << position % kChunk, before_[to] = before_[from];
    stages_[stage][to] = stages_[stage][from], origins_[stage][to] = origins_[stage][from];
  }

  // At first there is room for every child. The slots hold copies, half of which take the other.
  JQ_ALWAYS_INLINE void Double(int position) {
    for (int path = 0; path < kPaths; ++path) {
      if (path >> position & 1) Branch(path, path, position);
    }
  }

  // Bisects for the total that as many better children are above as other children are below.
  JQ_ALWAYS_INLINE void KeepBest(int position) {
    constexpr int kMostHalvings = 20;  // Equal totals may leave no such bound.
    int32_t least = INT32_MAX, most = 0;
    for (int path = 0; path < kPaths; ++path) {
      least = std::min(least, Bits(other_totals_[path]));
      most = std::max(most, Bits(totals_[path]));
    }
    float low = FromBits(least), high = FromBits(most), bound = 0;
    for (int i = 0; i < kMostHalvings; ++i) {
      bound = (low + high) / 2;
      int32_t spare = 0;
      for (int path = 0; path < kPaths; ++path) {
        spare += (totals_[path] > bound) - (other_totals_[path] <= bound);
      }
      if (spare == 0) break;
      low = spare > 0 ? bound : low, high = spare > 0 ? high : bound;
    }
    const auto is_dropped = [&](int path)
                                __attribute__((always_inline)) { return totals_[path] > bound; };
    const auto branches = [&](int path) __attribute__((always_inline)) {
      return other_totals_[path] <= bound;
    };
    uint64_t to = PathsWhere(is_dropped), from = PathsWhere(branches);
    for (; to && from; to &= to - 1, from &= from - 1) {
      Branch(__builtin_ctzll(from), __builtin_ctzll(to), position);
    }
  }

  // The value takes the place of its own target, and moves the targets after it.
  JQ_ALWAYS_INLINE void FeedForward(int position) {
    const int stage = position / kStage, place = position % kStage, next = (place + 1) % kStage;
    const float* feedback = run_.feedback + position * run_.length + stage * kStage;
    Stage kept, change;
    for (int i = 0; i < kStage; ++i) {
      kept[i] = i != place;
      change[i] = i > place ? feedback[i] * -run_.scales[position] : i == place;
    }
    Stage* paths = stages_[stage];
    for (int path = 0; path < kPaths; ++path) {
      paths[path] = paths[path] * kept + values_[path] * change;
    }
    for (int path = 0; path < kPaths; ++path) targets_[path] = paths[path][next];
  }

  JQ_ALWAYS_INLINE void FindLevels(const int8_t* values, int count, uint8_t* levels) const {
    uint32_t lowest = 0, before = 0;
    for (int position = 0; position < count; ++position) {
      const int place = position % kChunk, value = (values[position] + kTrellisZero) & 127;
      if (place == 0) before = std::exchange(lowest, 0);
      const int32_t pair = run_.neighbours[value << kDitherBits | Dither(lowest, before, place)];
      levels[position] = (pair >> 16) + (value != (pair & 127));
      lowest |= uint32_t(levels[position] & 1) << place;
    }
  }

  // For each path that ends a stage, its values there, and the path that it went on from. In the
  // current stage, the places still to come hold targets.
  Stage stages_[kStages][kPaths], spare_[kPaths];
  uint8_t origins_[kStages][kPaths];
  float totals_[kPaths] = {}, other_totals_[kPaths], values_[kPaths], other_values_[kPaths];
  float targets_[kPaths];
  uint32_t lowest_[kPaths] = {}, before_[kPaths];  // The lowest bits of two chunks' levels.
  const Row run_;
};

struct SearchJob {
  Row first;
  int64_t rows;
  uint8_t* levels;
  int8_t* values;

  JQ_ALWAYS_INLINE void Run(int64_t task) const {
    for (int64_t row = task * kRowsInTask; row < std::min(rows, (task + 1) * kRowsInTask); ++row) {
      const int64_t start = row * first.length;
      Row run = first;
      run.aims += start, run.scales += start;
      int64_t used = run.length;  // Padding has no scale, and needs no search.
      while (used && run.scales[used - 1] == 0) --used;
      std::fill_n(levels + start, run.length, 0);
      std::fill_n(values + start, run.length, 0);
      Beam(run).Search(CeilDiv(used, kStage), levels + start, values + start);
    }
  }
};

ffi::Error Search(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> aims, ffi::Buffer<ffi::F32> scales,
                  ffi::Buffer<ffi::F32> feedback, ffi::Buffer<ffi::F32> costs,
                  ffi::Buffer<ffi::S32> neighbours, ffi::ResultBuffer<ffi::U8> levels,
                  ffi::ResultBuffer<ffi::S8> values) {
  const int64_t rows = aims.dimensions()[0], length = aims.dimensions()[1];
  const size_t count = aims.element_count();
  if (length % kChunk || length > kTrellisRun || scales.element_count() != count ||
      levels->element_count() != count || values->element_count() != count ||
      int64_t(feedback.element_count()) != length * length ||
      int64_t(costs.element_count()) != length || neighbours.element_count() != kNeighbourCount) {
    return UnsoundCall();
  }
  const Row first{aims.typed_data(),  scales.typed_data(),     feedback.typed_data(),
                  costs.typed_data(), neighbours.typed_data(), length};
  const SearchJob job{first, rows, levels->typed_data(), values->typed_data()};
  return RunTasks(pool, CeilDiv(rows, kRowsInTask), job);
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantSearch, Search,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Ret<ffi::Buffer<ffi::U8>>()
                                  .Ret<ffi::Buffer<ffi::S8>>());

#pragma GCC visibility pop

}  // namespace jaxquant
