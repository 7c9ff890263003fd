// The backward pass of causal attention. A task takes a block of queries at a time, and holds their
// scores for all the keys that they see. It sums the gradients of keys and values transposed, so
// that only small operands need transposing.
#pragma once

#include "attention.h"
#include "attention_gradient_problem.h"

JQ_BEGIN(JQ_FEATURES)

namespace jaxquant::JQ_ISA::gradient {

constexpr int64_t kQueries = 96, kKeys = 128;  // In one block.
constexpr int64_t kBlock = kQueries * kKeys;

// A matrix with rows of whole chunks, which can be made into either operand of a `BlockProduct`.
struct Matrix {
  float* data;
  int64_t rows, columns;

  // Copies the first `count` rows of in[..][width], and fills the rest with zeros.
  void Fill(const float* in, int64_t count, int64_t width) const {
    std::fill_n(data, rows * columns, 0.0f);
    for (int64_t r = 0; r < count; ++r) std::copy_n(in + r * width, width, data + r * columns);
  }

  Matrix TransposedInto(float* out) const {
    Transpose(data, columns, rows, columns, out, rows);
    return {out, columns, rows};
  }

  // Each of these two rounds it to pairs if need be, in `out`, which may be its own memory.
  Matrix AsLeft(bool in_pairs, float* out) const {
    if (!in_pairs) return *this;
    RoundLine(data, rows * columns, out);
    return {out, rows, columns / 2};
  }

  Matrix AsRight(bool in_pairs, float* out) const {
    if (!in_pairs) return *this;
    const int64_t apart = kLanes * columns;
    for (int64_t run = 0; run < rows * columns; run += 2 * apart) {
      for (int64_t i = 0; i < apart; i += kLanes) {
        Store(out + run / 2 + i, RoundToPairs(Load(data + run + i), Load(data + run + apart + i)));
      }
    }
    return {out, rows / 2, columns};
  }
};

inline BlockProduct Times(const Matrix& a, const Matrix& b, float* c, bool adds) {
  return {a.data, b.data, c, a.columns, b.columns, b.columns, a.rows, b.columns, b.rows, adds};
}

// Some of the blocks of one head's queries, and what they add to its keys' and values' gradients.
class Task {
 public:
  Task(const AttentionGradient& p, int64_t head, float* sums)
      : p_(p),
        head_(head),
        depth_(RoundUp(p.depth, kChunk)),
        key_blocks_(CeilDiv(p.length, kKeys)),
        texts_(p.texts + head * p.length),
        sums_(sums),
        multiply_(p.unit),
        in_pairs_(multiply_.takes_pairs()),
        of_keys_(3 * key_blocks_ * kKeys * depth_),
        of_queries_(5 * kQueries * depth_),
        weights_((key_blocks_ + 2) * kBlock) {
    for (int64_t block = 0; block < key_blocks_; ++block) ReadKeys(block);
    std::fill_n(sums_, 2 * key_blocks_ * kKeys * depth_, 0.0f);
  }

  void Run(int64_t first_row) {
    first_row_ = first_row, rows_ = std::min(kQueries, p_.rows() - first_row);
    const int64_t offset = (head_ * p_.rows() + first_row) * p_.depth, size = kQueries * depth_;
    float* memory = of_queries_.data();
    Matrix plain[2], transposed[2];  // The queries, and the gradient of their results.
    for (int i = 0; i < 2; ++i) {
      const Matrix own{memory + i * size, kQueries, depth_};
      own.Fill((i ? p_.of_results : p_.queries) + offset, rows_, p_.depth);
      float* other = memory + (2 + i) * size;
      transposed[i] = own.TransposedInto(other).AsLeft(in_pairs_, other);
      plain[i] = own.AsLeft(in_pairs_, own.data);
    }
    FindSeenBlocks();
    FindWeights(plain[0]);

    float *of_queries = memory + 4 * size, *spare = Weights(key_blocks_ + 1);
    for (const int64_t block : seen_) {
      const Matrix weights{Weights(block), kQueries, kKeys};
      const Matrix of_scores{Weights(key_blocks_), kQueries, kKeys};
      multiply_(Times(plain[1], keys_[block].values_transposed, of_scores.data, false));
      ThroughSoftmax(weights.data, of_scores.data);
      float* sums = sums_ + 2 * block * kKeys * depth_;
      multiply_(Times(transposed[0], of_scores.AsRight(in_pairs_, spare), sums, true));
      multiply_(
          Times(transposed[1], weights.AsRight(in_pairs_, spare), sums + kKeys * depth_, true));
      multiply_(Times(of_scores.AsLeft(in_pairs_, spare), keys_[block].keys, of_queries,
                      block != seen_[0]));
    }
    for (int64_t r = 0; r < rows_; ++r) {
      std::copy_n(of_queries + r * depth_, p_.depth, p_.of_queries + offset + r * p_.depth);
    }
  }

 private:
  struct KeyBlock {
    Matrix keys, keys_transposed, values_transposed;
    int32_t least_text, most_text;
  };

  float* Weights(int64_t block) const { return weights_.data() + block * kBlock; }
  int64_t TokenOf(int64_t r) const { return (first_row_ + r) / p_.group; }

  void ReadKeys(int64_t block) {
    const int64_t first = block * kKeys, count = std::min(kKeys, p_.length - first);
    const int64_t offset = (head_ * p_.length + first) * p_.depth, size = kKeys * depth_;
    float* memory = of_keys_.data() + 3 * block * size;
    const Matrix plain{memory, kKeys, depth_};
    const auto transposed = [&](const float* in, float* out) {
      plain.Fill(in + offset, count, p_.depth);
      return plain.TransposedInto(out).AsRight(in_pairs_, out);
    };
    const Matrix values = transposed(p_.values, memory + size);
    const Matrix keys = transposed(p_.keys, memory + 2 * size);
    const auto [least, most] = std::minmax_element(texts_ + first, texts_ + first + count);
    keys_.push_back({plain.AsRight(in_pairs_, memory), keys, values, *least, *most});
  }

  // A token sees itself, so there is at least one.
  void FindSeenBlocks() {
    const int64_t first = TokenOf(0), last = TokenOf(rows_ - 1);
    const auto [least, most] = std::minmax_element(texts_ + first, texts_ + last + 1);
    seen_.clear();
    for (int64_t b = std::max<int64_t>(0, first - p_.window + 1) / kKeys; b <= last / kKeys; ++b) {
      if (keys_[b].least_text <= *most && keys_[b].most_text >= *least) seen_.push_back(b);
    }
  }

  // Leaves the exponentials of the scores, and in `shares_` what turns each row into a softmax.
  void FindWeights(const Matrix& queries) {
    for (const int64_t block : seen_) {
      multiply_(Times(queries, keys_[block].keys_transposed, Weights(block), false));
    }
    for (int64_t r = 0; r < rows_; ++r) {
      const Floats scale = Splat(p_.scale);
      Floats largest = Splat(-INFINITY), total = {};
      for (const int64_t block : seen_) {
        float* line = Weights(block) + r * kKeys;
        for (int i = 0; i < kKeys; i += kLanes) Store(line + i, Mul(Load(line + i), scale));
        Hide(TokenOf(r), block, line);
        for (int i = 0; i < kKeys; i += kLanes) largest = Max(largest, Load(line + i));
      }
      largest = Splat(MaxOfLanes(largest));
      for (const int64_t block : seen_) {
        float* line = Weights(block) + r * kKeys;
        for (int i = 0; i < kKeys; i += kLanes) {
          const Floats weight = Exp(Sub(Load(line + i), largest));
          Store(line + i, weight);
          total = Add(total, weight);
        }
      }
      shares_[r] = 1 / SumOfLanes(total);
    }
  }

  JQ_INLINE void Hide(int64_t token, int64_t block, float* line) const {
    const int64_t first = block * kKeys;
    const int64_t start = std::clamp<int64_t>(token - p_.window + 1 - first, 0, kKeys);
    const int64_t stop = std::clamp<int64_t>(token + 1 - first, 0, kKeys);
    std::fill(line, line + start, -INFINITY);
    std::fill(line + stop, line + kKeys, -INFINITY);
    const int32_t text = texts_[token];
    if (keys_[block].least_text == text && keys_[block].most_text == text) return;
    for (int64_t i = start; i < stop; ++i)
      line[i] = texts_[first + i] == text ? line[i] : -INFINITY;
  }

  // Turns the gradient of the weights into that of the scores. Rows past the last are zeros.
  void ThroughSoftmax(float* weights, float* of_weights) const {
    const float* expected = p_.expected + head_ * p_.rows() + first_row_;
    for (int64_t r = 0; r < rows_; ++r) {
      const Floats share = Splat(shares_[r]), mean = Splat(expected[r]), scale = Splat(p_.scale);
      for (int64_t i = r * kKeys; i < (r + 1) * kKeys; i += kLanes) {
        const Floats weight = Mul(Load(weights + i), share);
        Store(weights + i, weight);
        Store(of_weights + i, Mul(Mul(weight, scale), Sub(Load(of_weights + i), mean)));
      }
    }
  }

  const AttentionGradient& p_;
  const int64_t head_, depth_, key_blocks_;
  const int32_t* texts_;
  float* sums_;  // [key block][keys or values][depth][kKeys]
  const BlockMultiplier multiply_;
  const bool in_pairs_;
  const Scratch<float> of_keys_, of_queries_, weights_;
  std::vector<KeyBlock> keys_;
  std::vector<int64_t> seen_;
  int64_t first_row_ = 0, rows_ = 0;
  float shares_[kQueries];
};

// Adds up the `Task::sums_` of one head's tasks, and writes them as [length][depth].
inline void WriteSums(const AttentionGradient& p, int64_t head, float* sums, int64_t tasks) {
  const int64_t depth = RoundUp(p.depth, kChunk), size = 2 * RoundUp(p.length, kKeys) * depth;
  for (int64_t task = 1; task < tasks; ++task) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[task * size + i];
  }
  for (int64_t key = 0; key < p.length; ++key) {
    const float* own = sums + key / kKeys * 2 * kKeys * depth + key % kKeys;
    const int64_t offset = (head * p.length + key) * p.depth;
    for (int64_t i = 0; i < p.depth; ++i) {
      p.of_keys[offset + i] = own[i * kKeys];
      p.of_values[offset + i] = own[(depth + i) * kKeys];
    }
  }
}

inline void Run(const AttentionGradient& p, const Workers& workers) {
  // The shapes alone decide how many tasks share a head, so that the sums' order is fixed.
  constexpr int64_t kLeastTasks = 16;
  const int64_t blocks = CeilDiv(p.rows(), kQueries);
  const int64_t tasks = std::min(blocks, CeilDiv(kLeastTasks, p.heads));
  const int64_t size = 2 * RoundUp(p.length, kKeys) * RoundUp(p.depth, kChunk);
  const Scratch<float> sums(p.heads * tasks * size);
  ParallelFor(workers, p.heads * tasks, kWait, [&](int64_t number) {
    Task task(p, number / tasks, sums.data() + number * size);
    for (int64_t block = number % tasks; block < blocks; block += tasks) task.Run(block * kQueries);
  });
  ParallelFor(workers, p.heads, kLeave,
              [&](int64_t head) { WriteSums(p, head, sums.data() + head * tasks * size, tasks); });
}

}  // namespace jaxquant::JQ_ISA::gradient

JQ_END

void jaxquant::JQ_ISA::Differentiate(const AttentionGradient& problem, const Workers& workers) {
  gradient::Run(problem, workers);
}
