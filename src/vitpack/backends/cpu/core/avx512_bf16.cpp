// The core for AVX-512 with VNNI and BF16.
#include "x86.h"
#include "exports.h"
