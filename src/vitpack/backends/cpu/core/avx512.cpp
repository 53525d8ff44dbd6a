// The core for AVX-512 without VNNI.
#include "x86.h"
#include "exports.h"
