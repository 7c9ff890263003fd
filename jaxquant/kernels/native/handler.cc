// The FFI entry points. They trust nothing: every buffer is checked before a kernel reads it.
// This file is compiled for any x86-64, so that it loads on a CPU that cannot run the kernels.
#include <cpuid.h>

#include <algorithm>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "problem.h"
#include "routing.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

using Integers = ffi::BufferR1<ffi::S32>;

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool HasShape(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dims = buffer.dimensions();
  return std::equal(dims.begin(), dims.end(), shape.begin(), shape.end());
}

// The operands that most calls lack. XLA spends time on each one that is passed, even if it is
// empty, so a mask says which are. The others read as empty.
class OptionalOperands {
 public:
  OptionalOperands(ffi::RemainingArgs given, int64_t mask) : given_(given), mask_(mask) {}

  template <class Buffer>
  Buffer Next() {
    static int64_t length = 0;
    static const XLA_FFI_Buffer empty{
        XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_S32, nullptr, 1, &length};
    const bool is_given = mask_ & 1;
    mask_ >>= 1;
    if (!is_given) return Buffer(&empty);
    const auto buffer = given_.get<Buffer>(taken_++);
    Require(buffer.has_value(), "an operand in the mask is missing, or has the wrong type");
    return *buffer;
  }

 private:
  ffi::RemainingArgs given_;
  int64_t mask_;
  size_t taken_ = 0;
};

// An empty buffer stands for a leaf that the format does not have.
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

void ReadCodes(const ffi::AnyBuffer& codes, ffi::Span<const float> table, Problem& p) {
  Weights& w = p.w;
  const bool nibbles = codes.element_type() == ffi::U16;
  Require(nibbles || codes.element_type() == ffi::S8, "codes must be uint16 or int8");
  w.bits = nibbles ? 4 : 8;
  Require(HasShape(codes, {w.matrices, w.channels, w.row_bytes() / (nibbles ? 2 : 1)}),
          "the shape of the codes does not match x and the result");
  Require(table.size() == 0 || (nibbles && table.size() == 16),
          "a table must have 16 values, and 4-bit codes");
  w.codes = static_cast<const uint8_t*>(codes.untyped_data());
  w.table = table.size() ? table.begin() : nullptr;
}

void ReadScales(const ffi::AnyBuffer& scales, const ffi::AnyBuffer& offsets, int64_t group,
                Problem& p) {
  Weights& w = p.w;
  Require(group == w.depth || (group > 0 && group < w.depth && group % kChunk == 0),
          "the group must be the whole depth, or a multiple of 32 below it");
  w.groups = CeilDiv(w.depth, group);
  w.group_chunks = CeilDiv(group, kChunk);
  w.per_tensor = w.groups == 1 && HasShape(scales, {w.matrices, 1, 1});
  const int64_t channels = w.per_tensor ? 1 : w.channels;
  Require(HasShape(scales, {w.matrices, channels, w.groups}),
          "the shape of the scales does not match the codes and the group size");
  w.scales = AsValues(scales);
  w.offsets = AsValues(offsets);
  Require(w.offsets.type == Type::kAbsent ||
              (!w.table && HasShape(offsets, {w.matrices, channels, w.groups})),
          "offsets must have the shape of the scales, and integer codes");
}

void ReadBlocks(const ffi::AnyBuffer& block_scales, const ffi::AnyBuffer& centre, int64_t block,
                ffi::Span<const float> tree, Problem& p) {
  Weights& w = p.w;
  if (w.scales.type != Type::kByte) return;
  Require(block >= 0 && tree.size() == 256, "uint8 scales need a block size and 256 tree values");
  const int64_t count = w.per_tensor ? 1 : w.channels * w.groups;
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

enum Instructions { kTooOld, kAvx2, kVnni };

// Asks the CPU itself, since not every compiler's runtime initialises __builtin_cpu_supports.
Instructions BestInstructions() {
  constexpr unsigned kFeatures = bit_AVX | bit_FMA | bit_F16C | bit_OSXSAVE;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kFeatures) != kFeatures) return kTooOld;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // Which registers the system saves.
  if ((saved & kYmmState) != kYmmState) return kTooOld;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return kTooOld;
  const bool has_avx512 = (saved & kZmmState) == kZmmState && (b & kAvx512) == kAvx512;
  return has_avx512 && (c & bit_AVX512VNNI) ? kVnni : kAvx2;
}

ffi::Error Matmul(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::AnyBuffer codes,
                  ffi::AnyBuffer scales, ffi::RemainingArgs others, ffi::ResultBufferR3<ffi::F32> y,
                  int64_t given, bool transposed, bool int8, bool allow_vnni, int64_t group,
                  int64_t block, int64_t run_length, ffi::Span<const float> table, float unit,
                  ffi::Span<const float> tree) try {
  static const Instructions best = BestInstructions();  // CPUID is slow in a virtual machine.
  Require(best != kTooOld, "this CPU lacks AVX2, FMA or F16C");
  const auto in = x.dimensions(), out = y->dimensions();
  Require(x.element_count() > 0 && y->element_count() > 0, "x and the result must not be empty");
  Require(!(int8 && transposed), "int8 compute must contract the depth");
  Require(codes.dimensions().size() == 3, "the codes must have three axes");

  OptionalOperands optional(others, given);
  const auto offsets = optional.Next<ffi::AnyBuffer>();
  const auto block_scales = optional.Next<ffi::AnyBuffer>();
  const auto centre = optional.Next<ffi::AnyBuffer>();
  const auto input_scales = optional.Next<ffi::AnyBuffer>();
  const auto index = optional.Next<Integers>();
  const auto bounds = optional.Next<Integers>();
  const auto positions = optional.Next<Integers>();
  const auto runs = optional.Next<Integers>();

  Problem p{};
  int64_t rows = in[1], inner = in[2];
  if (positions.element_count()) {
    p.patches = ReadPatches(positions, runs, run_length, in[2]);
    rows *= p.patches.position_count;
    inner = p.patches.run_count * run_length;
  }
  Require(in[0] == out[0] && rows == out[1], "x and the result must have the same leading axes");
  p.rows = in[0] * rows;
  p.transposed = transposed;
  p.int8 = int8;
  p.x = x.typed_data();
  p.y = y->typed_data();
  p.w.matrices = codes.dimensions()[0];
  p.w.depth = transposed ? out[2] : inner;
  p.w.channels = transposed ? inner : out[2];
  p.w.unit = unit;
  ReadCodes(codes, table, p);
  ReadScales(scales, offsets, group, p);
  ReadBlocks(block_scales, centre, block, tree, p);
  ReadRotation(input_scales, p);
  ReadRouting(index, bounds, in[0], p);

  const auto schedule = [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); };
  const auto matmul = allow_vnni && best == kVnni ? vnni::Matmul : avx2::Matmul;
  const Workers workers{std::max<int64_t>(1, pool.num_threads()), schedule};
  SumSegments(p, [&](const Problem& part) { matmul(part, workers); });
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jaxquant's native matmul: ") + error.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxquant's native matmul: out of memory");
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int JaxquantInstructions() { return BestInstructions(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantMatmul, Matmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("given")
                                  .Attr<bool>("transposed")
                                  .Attr<bool>("int8")
                                  .Attr<bool>("allow_vnni")
                                  .Attr<int64_t>("group")
                                  .Attr<int64_t>("block")
                                  .Attr<int64_t>("run_length")
                                  .Attr<ffi::Span<const float>>("table")
                                  .Attr<float>("unit")
                                  .Attr<ffi::Span<const float>>("tree"));

#pragma GCC visibility pop

}  // namespace jaxquant
