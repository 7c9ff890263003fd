// Checks a call of attention and runs it. Like call.cc, it trusts nothing.
#include <cstring>

#include "attention_problem.h"
#include "bfloat16_unit.h"
#include "call.h"

namespace jaxquant {
namespace {

constexpr int64_t kMostSteps = 32;  // A `KeyBlock` has a bit for each.

// Each method takes the next numbers and buffers, as its twin in kernels/attention.py gave them.
class Reader {
 public:
  explicit Reader(const AttentionCall& call) : call_(call) {}

  int64_t Number(int64_t least = 0, int64_t most = INT64_MAX) {
    Require(numbers_ < call_.numbers.size(), "the settings are from another version");
    const int64_t number = call_.numbers[numbers_++];
    Require(number >= least && number <= most, "a setting is out of its range");
    return number;
  }

  Attention ReadAttention() {
    const int64_t head_axes = Number(0, kMostAxes), row_axes = Number(0, kMostAxes - head_axes);
    a_.heads = a_.rows = 1;
    for (int64_t axis = 0; axis < head_axes + row_axes; ++axis) {
      a_.sizes.push_back(Number(1, call_.y.element_count() / (a_.heads * a_.rows)));
      (axis < head_axes ? a_.heads : a_.rows) *= a_.sizes.back();
    }
    a_.key_count = Number(1);
    const int64_t key_depth = Number(1, kMostHeadSize), value_depth = Number(1, kMostHeadSize);
    a_.queries = Floats(key_depth);
    a_.keys = ReadCache(key_depth), a_.values = ReadCache(value_depth);
    a_.y_layout = Strides(call_.y.element_count(), value_depth);
    Require(call_.y.element_type() == ffi::F32 && a_.y_layout.depth_stride == 1,
            "the result must be float32, with the depth last");
    a_.y = static_cast<float*>(call_.y.untyped_data());
    a_.scale = Scalar();
    for (int64_t steps = Number(0, kMostSteps); steps > 0; --steps) a_.steps.push_back(Step());
    Require(numbers_ == call_.numbers.size() && buffers_ == call_.buffers.size(),
            "the settings are from another version");
    return a_;
  }

 private:
  ffi::AnyBuffer Buffer() {
    Require(buffers_ < call_.buffers.size(), "an operand is missing");
    return call_.buffers[buffers_++];
  }

  ffi::AnyBuffer OptionalBuffer() {
    return Number(0, 1) ? Buffer() : ffi::AnyBuffer(EmptyBuffer());
  }

  ffi::Span<const float> OptionalTable() {
    const ffi::AnyBuffer table = OptionalBuffer();
    Require(!table.element_count() || table.element_type() == ffi::F32, "a table must be float32");
    return {static_cast<const float*>(table.untyped_data()), table.element_count()};
  }

  // Of an array of `size` values.
  Strided Strides(int64_t size, int64_t depth) {
    int64_t left = size - 1;
    Require(left >= 0, "no operand may be empty");
    const auto stride = [&](int64_t length) {
      const int64_t step = Number(0, length > 1 ? left / (length - 1) : INT32_MAX);
      return left -= step * (length - 1), step;
    };
    Strided array{};
    for (size_t axis = 0; axis < a_.sizes.size(); ++axis)
      array.strides[axis] = stride(a_.sizes[axis]);
    array.key_stride = stride(a_.key_count);
    array.depth_stride = stride(depth);
    return array;
  }

  Strided ArrayOf(const ffi::AnyBuffer& buffer, Type type, int64_t depth) {
    Strided array = Strides(buffer.element_count(), depth);
    array.values = {buffer.untyped_data(), type};
    return array;
  }

  Strided Floats(int64_t depth = 1) {
    const ffi::AnyBuffer buffer = Buffer();
    const auto type = buffer.element_type();
    if (type == ffi::F32) return ArrayOf(buffer, Type::kFloat32, depth);
    Require(type == ffi::BF16 || type == ffi::F16,
            "an operand must be float32, bfloat16 or float16");
    return ArrayOf(buffer, type == ffi::BF16 ? Type::kBFloat16 : Type::kFloat16, depth);
  }

  // A mask or integers.
  Strided Exactly(ffi::DataType type) {
    const ffi::AnyBuffer buffer = Buffer();
    Require(buffer.element_type() == type, "a mask must be boolean, and positions int32");
    return ArrayOf(buffer, Type::kByte, 1);
  }

  template <class T = float>
  T Scalar(ffi::DataType type = ffi::F32) {
    const ffi::AnyBuffer buffer = Buffer();
    Require(buffer.element_type() == type && buffer.element_count() == 1,
            "a scalar has the wrong type");
    return *static_cast<const T*>(buffer.untyped_data());
  }

  Cache ReadCache(int64_t depth) {
    if (!Number(0, 1)) return {Floats(depth), std::nullopt, 0, depth};
    int64_t numbers[sizeof(Settings) / sizeof(int64_t)];
    for (int64_t& number : numbers) number = Number();
    Settings settings;
    std::memcpy(&settings, numbers, sizeof(settings));
    const ffi::AnyBuffer none(EmptyBuffer());
    // Braces evaluate their items in order.
    const PackedBuffers buffers{Buffer(), Buffer(),        OptionalBuffer(), none,
                                none,     OptionalTable(), OptionalTable(),  1};
    const Weights w = ReadWeights(buffers, settings, a_.key_count, depth);
    Require(!w.is_trellis, "a cache cannot be a trellis");
    Require(!w.per_tensor || a_.key_count == 1, "each key needs scales of its own");
    // Its matrices may be one layer of a stack. An index is data, so any value may come.
    const int64_t count = Number(1, w.matrices);
    const int64_t layer = Number(0, 1) ? Scalar<int32_t>(ffi::S32) : 0;
    return {Strides(count, 1), w, std::clamp<int64_t>(layer, 0, w.matrices / count - 1) * count,
            depth};
  }

  ScoreStep Step() {
    ScoreStep step{};
    step.kind = ScoreStep::Kind(Number(0, ScoreStep::kCompare));
    if (step.kind == step.kMultiply || step.kind == step.kAdd) step.operand = Floats();
    if (step.kind < step.kMask) return step;
    step.operand = Exactly(step.kind == step.kMask ? ffi::PRED : ffi::S32);
    step.fill = Scalar(), step.adds = Number(0, 1);
    if (step.kind == step.kMask) return step;
    step.of_keys = Exactly(ffi::S32), step.relations = Number(0, 7);
    Require(step.of_keys.key_stride == 1, "the keys' integers must lie side by side");
    return step;
  }

  const AttentionCall& call_;
  size_t numbers_ = 0, buffers_ = 0;  // How many have been taken.
  Attention a_{};
};

}  // namespace

void Run(const AttentionCall& call, const Workers& workers) {
  Reader reader(call);
  const int64_t instructions = reader.Number(), unit = reader.Number();
  const Machine machine = MachineFor(instructions, unit);
  Attention attention = reader.ReadAttention();
  attention.unit = machine.unit;
#ifdef __x86_64__
  (machine.instructions >= kAvx512 ? avx512::Attend : avx2::Attend)(attention, workers);
#else
  neon::Attend(attention, workers);
#endif
}

}  // namespace jaxquant
