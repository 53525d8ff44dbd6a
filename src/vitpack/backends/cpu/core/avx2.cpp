// The core for AVX2 with FMA. The compiler's flags, from builds.py, select the instructions.
#include "x86.h"
#include "exports.h"
