// The kernels for a CPU with AVX-512 but no byte dot product, such as a Skylake Xeon.
#ifdef __x86_64__
#define JQ_ISA avx512
#define JQ_VECTORS "avx512.h"
#define JQ_FEATURES "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq"
#define JQ_HAS_DOTS 0
#define JQ_KNOWS_BFLOAT16 JQ_ASSEMBLES_AMX
#include "kernels.h"
#include "attention.h"
#include "attention_gradient.h"
#endif
