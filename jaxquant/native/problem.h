// One validated product, as the FFI handler hands it to the kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "parallel.h"

namespace jaxquant {

// Weights along the depth that are packed, and decoded, together.
constexpr int64_t kChunk = 32;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// What multiplies bfloat16 values. The stand-in is loops that do what AMX's instructions would.
enum class Bfloat16Unit { kNone, kDots, kTiles, kStandIn };

enum class Type { kAbsent, kByte, kFloat32, kBFloat16, kFloat16 };

constexpr int64_t SizeOf(Type type) {
  return type == Type::kFloat32 ? 4 : type == Type::kByte ? 1 : 2;
}

struct Values {
  const void* data;
  Type type;
};

constexpr int64_t kRotationBlock = 64;

// A stack of packed matrices. Each leaf holds the whole stack, and is indexed flat.
struct Weights {
  int64_t matrices;
  // This many matrices are interleaved channel by channel, as the heads of a cache may be. Codes,
  // scales and offsets are then [stack / interleaved, channels, interleaved, ...].
  int64_t interleaved;
  int64_t channels;
  int64_t depth;
  int bits;
  int exponent_bits;             // Of an 8-bit float, and otherwise zero.
  const uint16_t* input_scales;  // bfloat16 [matrices, rotated_depth]; null unless rotated.
  const uint8_t* codes;          // [stack, channels, row_bytes]
  const float* table;            // The 16 values of the codes, or null for integers.
  bool is_trellis;  // Then `table` has 16 coarse values, 16 fine ones, and each position's.
  float unit;       // Multiplies every scale. For int8 compute the table holds integers.

  int64_t groups;  // In one channel.
  int64_t group;   // The weights in a full one: 16, whole chunks, or the depth.
  bool per_tensor;
  Values scales;   // [stack, channels, groups], or [stack] if per_tensor. Bytes index `tree`.
  Values offsets;  // As `scales`. Bytes are zero points.

  // A byte stands for tree[byte] * block_scales[position / block] + centre. The last two may be
  // absent.
  int64_t block;
  const float* tree;
  Values block_scales;  // [stack, blocks]
  const float* centre;  // [stack]

  // If this is not zero, scales and offsets are packed integers of so many bits, and block_scales
  // is [stack, channels, blocks, 1 or 2]. See formats/block_scales.py.
  int scale_bits;

  // Then `codes` has the values, with no padding, and only the sizes above apply.
  bool is_bfloat16() const { return bits == 16; }
  bool has_offsets() const { return offsets.type != Type::kAbsent; }
  bool has_zero_points() const { return offsets.type == Type::kByte && !scale_bits; }
  int64_t blocks() const { return CeilDiv(groups, block); }  // In one channel, under scale_bits.
  // Of one channel of the scales, or of the offsets.
  int64_t scale_width() const { return scale_bits ? blocks() * block / 8 * scale_bits : groups; }
  int64_t chunks() const { return CeilDiv(depth, kChunk); }
  int64_t group_chunks() const { return CeilDiv(group, kChunk); }
  int parts() const { return groups > 1 && group < kChunk ? 2 : 1; }  // The groups in a chunk.
  int64_t scale_count() const { return per_tensor ? 1 : channels * groups; }  // Of one matrix.
  int64_t chunk_bytes() const { return kChunk * bits / 8; }
  int64_t row_bytes() const { return chunks() * chunk_bytes(); }
  int64_t rotated_depth() const { return CeilDiv(depth, kRotationBlock) * kRotationBlock; }
  int64_t stride() const { return interleaved * row_bytes(); }  // From one channel to the next.
  int64_t first_row(int64_t matrix) const {
    return matrix / interleaved * interleaved * channels + matrix % interleaved;
  }
  const uint8_t* rows(int64_t matrix) const { return codes + first_row(matrix) * row_bytes(); }
};

// Consecutive rows that meet one matrix.
struct Segment {
  int64_t matrix, first, rows;
};

// For a convolution, x holds images, and each row is a patch of one. A patch is `run_count` runs of
// `run_length` floats. Run j of the patch at position i starts at positions[i] + runs[j].
struct Patches {
  const int32_t* positions;  // Null if x holds the rows themselves.
  const int32_t* runs;
  int64_t position_count, run_count, run_length, image_size;
};

struct Problem {
  Weights w;
  int64_t rows;
  std::vector<Segment> segments;  // In order, and they do not overlap.
  std::vector<int64_t> order;     // Where each row lies in x and y. Empty if they are in order.
  Patches patches;
  bool transposed;  // Contract the channels, and not the depth.
  bool int8;        // Quantize the activations and multiply integers.
  // A span takes a second byte if more sixteenths of its values than this are swamped.
  int64_t most_swamped;
  Bfloat16Unit unit;  // If there is one, both operands are rounded for it. Never with `int8`.
  Values x;           // [rows, inner], or float32 [images, image_size]
  float* y;           // [rows, outer]

  int64_t inner() const { return transposed ? w.channels : w.depth; }
  int64_t outer() const { return transposed ? w.depth : w.channels; }
  int64_t place(int64_t row) const { return order.empty() ? row : order[row]; }
  // The segment that holds a row, or null.
  const Segment* segment_of(int64_t row) const {
    const auto is_before = [&](const Segment& s) { return s.first + s.rows <= row; };
    const auto found = std::partition_point(segments.begin(), segments.end(), is_before);
    return found != segments.end() && found->first <= row ? &*found : nullptr;
  }
  float* result(int64_t row) const { return y + place(row) * outer(); }
};

// Each needs the instructions that its .cc file names, and throws std::bad_alloc.
namespace avx2 {
void Matmul(const Problem& problem, const Workers& workers);
}
namespace avx512 {
void Matmul(const Problem& problem, const Workers& workers);
}
namespace neon {
void Matmul(const Problem& problem, const Workers& workers);
}
namespace avx512_vnni {
void Matmul(const Problem& problem, const Workers& workers);
}

}  // namespace jaxquant
