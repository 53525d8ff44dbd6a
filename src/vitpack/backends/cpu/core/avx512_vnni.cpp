// The core for AVX-512 with VNNI.
#include "avx512.h"
#include "exports.h"
