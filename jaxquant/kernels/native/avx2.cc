// The kernels for any CPU with AVX2.
#define JQ_ISA avx2
#define JQ_FEATURES "avx2,fma,f16c"
#define JQ_HAS_VNNI 0
#include "kernels.h"
