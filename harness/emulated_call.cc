// Runs one call of the native kernel, from standard input to standard output, so that an emulator
// needs no JAX. emulation.py writes the input.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "call.h"

namespace {

using namespace jaxquant;

void Read(void* out, size_t bytes) {
  if (std::fread(out, 1, bytes, stdin) != bytes) throw std::runtime_error("the input is cut short");
}

template <class T>
T Read() {
  T value;
  Read(&value, sizeof(value));
  return value;
}

// The memory ends at a page that may not be touched, so a kernel that goes past it is stopped.
void* GuardedMemory(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), size = (bytes + page - 1) / page * page;
  void* start =
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* end = static_cast<char*>(start) + size;
  if (start == MAP_FAILED || mprotect(end, page, PROT_NONE)) throw std::bad_alloc();
  return end - bytes;
}

class Buffers {
 public:
  const XLA_FFI_Buffer* Next() {
    const auto type = static_cast<XLA_FFI_DataType>(Read<int64_t>());
    std::vector<int64_t>& shape = shapes_.emplace_back(Read<int64_t>());
    for (int64_t& length : shape) length = Read<int64_t>();
    const int64_t bytes = Read<int64_t>(), rank = shape.size();
    void* data = GuardedMemory(bytes);
    Read(data, bytes);
    buffers_.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, type, data, rank, shape.data()});
    return &buffers_.back();
  }

  ffi::Span<const float> NextFloats() {
    const ffi::BufferR1<ffi::F32> buffer(Next());
    return {buffer.typed_data(), buffer.element_count()};
  }

 private:
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<XLA_FFI_Buffer> buffers_;
};

ffi::AnyBuffer RunMatmul(Buffers& buffers, const Workers& workers) {
  const auto leaf = [&] { return ffi::AnyBuffer(buffers.Next()); };
  const auto integers = [&] { return Integers(buffers.Next()); };
  const auto floats = [&] { return buffers.NextFloats(); };
  const ffi::AnyBuffer x = leaf();
  // Braces evaluate their items in order.
  const PackedBuffers w{leaf(), leaf(), leaf(), leaf(), leaf(), floats(), floats(), floats()[0]};
  const XLA_FFI_Buffer* y;
  const Call call{x,
                  w,
                  leaf(),
                  integers(),
                  integers(),
                  integers(),
                  integers(),
                  ffi::BufferR3<ffi::F32>(y = buffers.Next()),
                  Read<Settings>()};
  Run(call, workers);
  return ffi::AnyBuffer(y);
}

ffi::AnyBuffer RunAttention(Buffers& buffers, const Workers& workers) {
  const int64_t count = Read<int64_t>();
  const ffi::BufferR1<ffi::S64> numbers(buffers.Next());
  AttentionCall call{
      {numbers.typed_data(), numbers.element_count()}, {}, ffi::AnyBuffer(buffers.Next())};
  for (int64_t i = 0; i < count; ++i) call.buffers.emplace_back(buffers.Next());
  Run(call, workers);
  return call.y;
}

}  // namespace

// Its argument is the name of the call's target.
int main(int, char** arguments) try {
  Buffers buffers;
  const Workers workers{3, [](std::function<void()> work) { std::thread(work).detach(); }};
  const bool is_attention = std::string_view(arguments[1]) == "jaxquant_attention";
  const ffi::AnyBuffer y = (is_attention ? RunAttention : RunMatmul)(buffers, workers);
  std::fwrite(y.untyped_data(), 1, y.size_bytes(), stdout);
  std::fflush(stdout);
  std::_Exit(0);  // Helpers may still be waiting for work.
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
