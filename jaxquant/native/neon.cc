// The kernels for a 64-bit Arm CPU with the dot-product instructions.
#ifdef __aarch64__
#define JQ_ISA neon
#define JQ_VECTORS "neon.h"
#ifdef __clang__
#define JQ_FEATURES "dotprod"
#else
#define JQ_FEATURES "arch=armv8.2-a+dotprod"
#endif
#define JQ_HAS_DOTS 1
#include "kernels.h"
#include "attention.h"
#include "attention_gradient.h"
#endif
