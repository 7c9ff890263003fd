// The kernels for any CPU with AVX2.
#ifdef __x86_64__
#define JQ_ISA avx2
#define JQ_VECTORS "avx2.h"
#define JQ_FEATURES "avx2,fma,f16c"
#define JQ_HAS_DOTS 0
#include "kernels.h"
#include "attention.h"
#include "attention_gradient.h"
#endif
