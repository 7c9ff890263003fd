// The same kernels with AVX-512's byte dot product and 32 registers, still on 256-bit vectors.
#ifdef __x86_64__
#include <immintrin.h>
#define JQ_ISA vnni
#define JQ_VECTORS "x86.h"
#define JQ_FEATURES "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"
#define JQ_HAS_DOTS 1
#include "kernels.h"
#endif
