// The core for AVX-512 with VNNI.
#include "x86.h"
#include "exports.h"
