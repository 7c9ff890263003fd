// The kernels for a CPU with AVX-512 and its byte dot product.
#ifdef __x86_64__
#define JQ_ISA avx512_vnni
#define JQ_VECTORS "avx512.h"
#define JQ_FEATURES "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"
#define JQ_HAS_DOTS 1
#define JQ_FLOATS_FROM avx512  // They would be the same code.
#include "kernels.h"
#endif
