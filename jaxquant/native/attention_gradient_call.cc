// The entry point for the gradient of causal attention.
#include <algorithm>
#include <new>

#include "attention_gradient_problem.h"
#include "bfloat16_unit.h"
#include "call.h"

namespace jaxquant {
namespace {

using Rank3 = ffi::BufferR3<ffi::F32>;
using Rank4 = ffi::BufferR4<ffi::F32>;

// Whether the axes of `whole` start with those of `part`.
template <class Whole, class Part>
bool StartsWith(const Whole& whole, const Part& part) {
  return std::equal(part.dimensions().begin(), part.dimensions().end(), whole.dimensions().begin());
}

ffi::Error Differentiate(ffi::ThreadPool pool, Rank4 queries, Rank3 keys, Rank3 values,
                         ffi::BufferR2<ffi::S32> texts, Rank4 of_results, Rank3 expected,
                         ffi::Result<Rank4> of_queries, ffi::Result<Rank3> of_keys,
                         ffi::Result<Rank3> of_values, int64_t instructions, int64_t unit,
                         int64_t window, float scale) try {
  const auto sizes = queries.dimensions();
  Require(queries.element_count() > 0 && window > 0 && StartsWith(queries, texts) &&
              StartsWith(queries, expected) && StartsWith(queries, of_results) &&
              StartsWith(queries, *of_queries) && StartsWith(keys, texts) &&
              keys.dimensions()[2] == sizes[3] && StartsWith(keys, values) &&
              StartsWith(keys, *of_keys) && StartsWith(keys, *of_values),
          "jaxquant's native gradient of attention: the operands do not fit together");
  const Machine machine = MachineFor(instructions, unit);
  const AttentionGradient problem{sizes[0],
                                  sizes[1],
                                  sizes[2],
                                  sizes[3],
                                  std::min(window, sizes[1]),
                                  scale,
                                  machine.unit,
                                  queries.typed_data(),
                                  keys.typed_data(),
                                  values.typed_data(),
                                  of_results.typed_data(),
                                  expected.typed_data(),
                                  texts.typed_data(),
                                  of_queries->typed_data(),
                                  of_keys->typed_data(),
                                  of_values->typed_data()};
  const Workers workers = WorkersOf(pool);
#ifdef __x86_64__
  (machine.instructions >= kAvx512 ? avx512::Differentiate : avx2::Differentiate)(problem, workers);
#else
  neon::Differentiate(problem, workers);
#endif
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                    "jaxquant's native gradient of attention: out of memory");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantAttentionGradient, Differentiate,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Rank4>()
                                  .Arg<Rank3>()
                                  .Arg<Rank3>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<Rank4>()
                                  .Arg<Rank3>()
                                  .Ret<Rank4>()
                                  .Ret<Rank3>()
                                  .Ret<Rank3>()
                                  .Attr<int64_t>("instructions")
                                  .Attr<int64_t>("unit")
                                  .Attr<int64_t>("window")
                                  .Attr<float>("scale"));

#pragma GCC visibility pop

}  // namespace jaxquant
