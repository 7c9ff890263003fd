// The entry points for XLA's FFI.
#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "call.h"
#include "bfloat16_unit.h"

namespace jaxquant {
namespace {

// The operands that most calls lack. XLA spends time on each one that is passed, even if it is
// empty, so a mask says which are. The others read as empty.
class OptionalOperands {
 public:
  OptionalOperands(ffi::RemainingArgs given, int64_t mask) : given_(given), mask_(mask) {}

  template <class Buffer>
  Buffer Next() {
    const bool is_given = mask_ & 1;
    mask_ >>= 1;
    if (!is_given) return Buffer(EmptyBuffer());
    const auto buffer = given_.get<Buffer>(taken_++);
    if (!buffer.has_value()) {
      throw std::invalid_argument("an operand in the mask is missing, or has the wrong type");
    }
    return *buffer;
  }

 private:
  ffi::RemainingArgs given_;
  int64_t mask_;
  size_t taken_ = 0;
};

// `read` gives the call.
template <class F>
ffi::Error RunCall(ffi::ThreadPool& pool, const std::string& name, F read) try {
  Run(read(), WorkersOf(pool));
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument("jaxquant's native " + name + ": " + error.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                    "jaxquant's native " + name + ": out of memory");
}

ffi::Error Matmul(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes,
                  ffi::AnyBuffer scales, ffi::RemainingArgs others, ffi::ResultBufferR3<ffi::F32> y,
                  ffi::Span<const int64_t> numbers, ffi::Span<const float> table,
                  ffi::Span<const float> tree, float unit) {
  return RunCall(pool, "matmul", [&] {
    Settings settings;
    Require(numbers.size() * sizeof(int64_t) == sizeof(settings),
            "the settings are from another version; reinstall jaxquant");
    std::memcpy(&settings, numbers.begin(), sizeof(settings));
    OptionalOperands optional(others, settings.given);
    const auto leaf = [&] { return optional.Next<ffi::AnyBuffer>(); };
    const auto integers = [&] { return optional.Next<Integers>(); };
    // Braces evaluate their items in order.
    const PackedBuffers w{codes, scales, leaf(), leaf(), leaf(), table, tree, unit};
    return Call{x, w, leaf(), integers(), integers(), integers(), integers(), *y, settings};
  });
}

ffi::Error Attend(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> y,
                  ffi::Span<const int64_t> numbers) {
  return RunCall(pool, "attention", [&] {
    AttentionCall call{numbers, {}, *y};
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto buffer = operands.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), "an operand is not an array");
      call.buffers.push_back(*buffer);
    }
    return call;
  });
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int JaxquantInstructions() { return BestInstructions(); }
extern "C" int JaxquantBfloat16Unit() { return int(BestUnit()); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantMatmul, Matmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<ffi::Span<const int64_t>>("settings")
                                  .Attr<ffi::Span<const float>>("table")
                                  .Attr<ffi::Span<const float>>("tree")
                                  .Attr<float>("unit"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantAttention, Attend,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<ffi::Span<const int64_t>>("settings"));

#pragma GCC visibility pop

}  // namespace jaxquant
