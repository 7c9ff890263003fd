// Finds what this CPU has for multiplying bfloat16 values, and which kernels may use it.
#pragma once

#include "instructions.h"
#include "problem.h"

namespace jaxquant {

// The first call asks the system for AMX's tiles, and has the unit pass a trial.
Bfloat16Unit BestUnit();

struct Machine {
  Instructions instructions;
  Bfloat16Unit unit;
};

// What a call gets that allows so many `instructions`, and asks for this `unit`. A program may have
// been compiled on another CPU. Throws std::invalid_argument if this one can run no kernel.
Machine MachineFor(int64_t instructions, int64_t unit);

// Whether the unit gives the exact product of some small integers.
namespace avx2 {
bool PassesTrial(Bfloat16Unit unit);
}
namespace avx512 {
bool PassesTrial(Bfloat16Unit unit);
}

}  // namespace jaxquant
