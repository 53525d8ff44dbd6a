// The core for AVX2 with AVX-VNNI.
#include "x86.h"
#include "exports.h"
