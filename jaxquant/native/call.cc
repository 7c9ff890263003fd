// Checks a call and runs it. It trusts nothing: every buffer is checked before a kernel reads it.
// This file needs no optional instructions, so it loads on a CPU that cannot run the kernels.
#include "call.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

#include "bfloat16_unit.h"
#include "problem.h"
#include "routing.h"

namespace jaxquant {
namespace {

bool HasShape(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dims = buffer.dimensions();
  return std::equal(dims.begin(), dims.end(), shape.begin(), shape.end());
}

Values AsValues(const ffi::AnyBuffer& buffer) {
  if (buffer.element_count() == 0) return {nullptr, Type::kAbsent};
  switch (buffer.element_type()) {
    case ffi::U8:
      return {buffer.untyped_data(), Type::kByte};
    case ffi::F32:
      return {buffer.untyped_data(), Type::kFloat32};
    case ffi::BF16:
      return {buffer.untyped_data(), Type::kBFloat16};
    case ffi::F16:
      return {buffer.untyped_data(), Type::kFloat16};
    default:
      throw std::invalid_argument("scales and offsets must be uint8, float32, bfloat16 or float16");
  }
}

void ReadCodes(const PackedBuffers& buffers, const Settings& settings, Weights& w) {
  Require(settings.bits >= 2 && settings.bits <= 8, "codes must have from 2 to 8 bits");
  const bool is_float8 =
      settings.bits == 8 && (settings.exponent_bits == 4 || settings.exponent_bits == 5);
  Require(!settings.exponent_bits || (is_float8 && !settings.int8),
          "an 8-bit float must have 4 or 5 exponent bits, and float compute");
  w.bits = settings.bits;
  w.exponent_bits = settings.exponent_bits;
  w.is_trellis = settings.trellis;
  const auto word = w.bits == 8                    ? (is_float8 ? ffi::U8 : ffi::S8)
                    : w.bits == 4 && !w.is_trellis ? ffi::U16
                                                   : ffi::U32;
  Require(buffers.codes.element_type() == word, "the type of the codes does not match their bits");
  const int64_t words = w.row_bytes() / ffi::ByteWidth(word);
  Require(HasShape(buffers.codes, {w.matrices, w.channels, words}),
          "the shape of the codes does not match x and the result");
  if (w.is_trellis) {
    Require(w.bits <= 5 && buffers.table.size() == 32u + (8u << w.bits),
            "a trellis must have its three tables, and at most 5 bits");
  } else {
    Require(buffers.table.size() == 0 || (w.bits == 4 && buffers.table.size() == 16),
            "a table must have 16 values, and 4-bit codes");
  }
  w.codes = static_cast<const uint8_t*>(buffers.codes.untyped_data());
  w.table = buffers.table.size() ? buffers.table.begin() : nullptr;
}

void ReadScales(const PackedBuffers& buffers, const Settings& settings, Weights& w) {
  const ffi::AnyBuffer &scales = buffers.scales, &offsets = buffers.offsets;
  const int64_t group = settings.group, bits = settings.scale_bits;
  if (bits) {
    w.block = settings.block;
    Require(bits >= 2 && bits <= 8 && w.block > 0 && w.block % 8 == 0 && w.block <= INT32_MAX,
            "integer scales must have from 2 to 8 bits, in blocks that are a multiple of 8");
    w.scale_bits = bits;
  }
  const bool fits_chunks = group == kChunk / 2 || (group > 0 && group % kChunk == 0);
  Require(group == w.depth || (fits_chunks && group < w.depth),
          "the group must be the whole depth, or 16 or a multiple of 32 below it");
  w.groups = CeilDiv(w.depth, group);
  w.group = group;
  Require(!w.is_trellis || w.parts() == 1, "a trellis takes no groups of 16");
  w.per_tensor = !bits && w.groups == 1 && HasShape(scales, {w.matrices, 1, 1});
  const int64_t channels = w.per_tensor ? 1 : w.channels, width = w.scale_width();
  Require(HasShape(scales, {w.matrices, channels, width}),
          "the shape of the scales does not match the codes and the group size");
  w.scales = AsValues(scales);
  w.offsets = AsValues(offsets);
  Require(w.offsets.type == Type::kAbsent ||
              (!w.table && !w.exponent_bits && HasShape(offsets, {w.matrices, channels, width})),
          "offsets must have the shape of the scales, and integer codes");
}

void ReadBlocksOfIntegers(const ffi::AnyBuffer& block_scales, Weights& w) {
  Require(w.scales.type == Type::kByte && (!w.has_offsets() || w.offsets.type == Type::kByte),
          "integer scales and offsets must be packed in uint8");
  w.block_scales = AsValues(block_scales);
  Require(w.block_scales.type != Type::kByte &&
              HasShape(block_scales, {w.matrices, w.channels, w.blocks() * (1 + w.has_offsets())}),
          "block scales must be floats, one for each block of scales and of offsets");
}

void ReadBlocks(const ffi::AnyBuffer& block_scales, const ffi::AnyBuffer& centre, int64_t block,
                ffi::Span<const float> tree, Weights& w) {
  if (w.scale_bits) return ReadBlocksOfIntegers(block_scales, w);
  if (w.scales.type != Type::kByte) return;
  Require(block >= 0 && tree.size() == 256, "uint8 scales need a block size and 256 tree values");
  const int64_t count = w.scale_count();
  w.block = block ? std::min(block, count) : count;
  w.tree = tree.begin();
  w.block_scales = AsValues(block_scales);
  Require((!block && w.block_scales.type == Type::kAbsent) ||
              (w.block_scales.type != Type::kByte &&
               HasShape(block_scales, {w.matrices, CeilDiv(count, w.block)})),
          "block scales must be floats, one for each block of scales");
  if (!block) return;
  Require(centre.element_type() == ffi::F32 && HasShape(centre, {w.matrices, 1}),
          "the centre must be one float32 for each matrix");
  w.centre = static_cast<const float*>(centre.untyped_data());
}

Weights ReadBfloat16(const ffi::AnyBuffer& values, int64_t channels, int64_t depth) {
  Weights w{};
  w.matrices = values.dimensions().size() ? values.dimensions()[0] : 0;
  w.interleaved = 1, w.channels = channels, w.depth = depth, w.bits = 16;
  Require(HasShape(values, {w.matrices, channels, depth}),
          "the shape of the weights does not match x and the result");
  w.codes = static_cast<const uint8_t*>(values.untyped_data());
  return w;
}

// The buffers keep the shapes of a plain stack.
void ReadInterleaving(int64_t count, Weights& w) {
  Require(count > 0 && w.matrices % count == 0, "interleaved matrices must divide the stack");
  Require(count == 1 || (!w.per_tensor && w.scales.type != Type::kByte),
          "interleaved matrices need float scales for each channel");
  w.interleaved = count;
}

void ReadRotation(const ffi::AnyBuffer& input_scales, Problem& p) {
  if (input_scales.element_count() == 0) return;
  Require(!p.transposed, "a rotated product must contract the depth");
  Require(input_scales.element_type() == ffi::BF16 &&
              HasShape(input_scales, {p.w.matrices, 1, p.w.rotated_depth()}),
          "the input scales must be bfloat16, and fill whole blocks for each matrix");
  p.w.input_scales = static_cast<const uint16_t*>(input_scales.untyped_data());
}

// Returns the largest of some offsets.
int64_t CheckedOffsets(const Integers& offsets) {
  Require(offsets.element_count() > 0, "a convolution needs both positions and runs");
  const int32_t* first = offsets.typed_data();
  const auto [least, most] = std::minmax_element(first, first + offsets.element_count());
  Require(*least >= 0, "every patch must lie inside its image");
  return *most;
}

Patches ReadPatches(const Integers& positions, const Integers& runs, int64_t run_length,
                    int64_t image_size) {
  const int64_t last_run = CheckedOffsets(positions) + CheckedOffsets(runs);
  Require(run_length > 0 && run_length <= image_size - last_run,
          "every patch must lie inside its image");
  return {positions.typed_data(),        runs.typed_data(), int64_t(positions.element_count()),
          int64_t(runs.element_count()), run_length,        image_size};
}

// x has `parts` parts. With no index, they meet the matrices in order.
void ReadRouting(const Integers& index, const Integers& bounds, int64_t parts, Problem& p) {
  const int64_t count = index.element_count(), rows = p.rows / parts;
  if (bounds.element_count()) {
    Require(parts == 1 && int64_t(bounds.element_count()) == 2 * count,
            "a ragged product needs one part of x, and two bounds for each index");
    RouteByBounds(index.typed_data(), bounds.typed_data(), count, p);
  } else if (count) {
    Require(count == parts, "there must be one index for each part of x");
    RouteByIndex(index.typed_data(), count, rows, p);
  } else {
    Require(parts == p.w.matrices, "with no index, there must be one matrix for each part of x");
    for (int64_t i = 0; i < parts; ++i) p.segments.push_back({i, i * rows, rows});
  }
}

Problem ReadProblem(const Call& call) {
  const auto in = call.x.dimensions(), out = call.y.dimensions();
  Require(in.size() == 3, "x must have rank 3");
  const bool may_be_narrow = !call.positions.element_count();
  Require(
      call.x.element_type() == ffi::F32 || (may_be_narrow && call.x.element_type() == ffi::BF16),
      "the dtype of x must be float32, or bfloat16 if it holds no images");
  Require(call.x.element_count() > 0 && call.y.element_count() > 0,
          "x and the result must not be empty");
  Require(!(call.settings.int8 && call.settings.transposed),
          "int8 compute must contract the depth");
  Require(!(call.settings.int8 && call.settings.unit), "int8 compute takes no bfloat16 unit");

  Problem p{};
  int64_t rows = in[1], inner = in[2];
  if (call.positions.element_count()) {
    p.patches = ReadPatches(call.positions, call.runs, call.settings.run_length, in[2]);
    rows *= p.patches.position_count;
    inner = p.patches.run_count * call.settings.run_length;
  }
  Require(in[0] == out[0] && rows == out[1], "x and the result must have the same leading axes");
  p.rows = in[0] * rows;
  p.transposed = call.settings.transposed;
  p.int8 = call.settings.int8;
  p.most_swamped = std::clamp<int64_t>(call.settings.most_swamped, 0, 16);
  p.x = AsValues(call.x);
  p.y = call.y.typed_data();
  const int64_t channels = p.transposed ? inner : out[2], depth = p.transposed ? out[2] : inner;
  p.w = call.w.codes.element_type() == ffi::BF16
            ? ReadBfloat16(call.w.codes, channels, depth)
            : ReadWeights(call.w, call.settings, channels, depth);
  ReadRotation(call.input_scales, p);
  ReadRouting(call.index, call.bounds, in[0], p);
  return p;
}

}  // namespace

const XLA_FFI_Buffer* EmptyBuffer() {
  static int64_t length = 0;
  static const XLA_FFI_Buffer empty{
      XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_S32, nullptr, 1, &length};
  return &empty;
}

Weights ReadWeights(const PackedBuffers& buffers, const Settings& settings, int64_t channels,
                    int64_t depth) {
  Require(buffers.codes.dimensions().size() == 3, "the codes must have three axes");
  Weights w{};
  w.matrices = buffers.codes.dimensions()[0];
  w.channels = channels, w.depth = depth, w.unit = buffers.unit;
  ReadCodes(buffers, settings, w);
  ReadScales(buffers, settings, w);
  ReadBlocks(buffers.block_scales, buffers.centre, settings.block, buffers.tree, w);
  ReadInterleaving(settings.interleaved, w);
  return w;
}

void Run(const Call& call, const Workers& workers) {
  const Machine machine = MachineFor(call.settings.instructions, call.settings.unit);
#ifdef __x86_64__
  const auto matmul = machine.instructions == kAvx512Vnni ? avx512_vnni::Matmul
                      : machine.instructions == kAvx512   ? avx512::Matmul
                                                          : avx2::Matmul;
#else
  const auto matmul = neon::Matmul;
#endif
  Problem p = ReadProblem(call);
  p.unit = machine.unit;
  Require(!p.w.is_bfloat16() || p.unit != Bfloat16Unit::kNone,
          "bfloat16 weights need a bfloat16 unit; compile the program on this CPU");
  SumSegments(p, [&](const Problem& part) { matmul(part, workers); });
}

}  // namespace jaxquant
