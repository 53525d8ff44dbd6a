// The core. It is compiled once for each build, whose flags, from builds.py, select the instructions.
#ifdef __aarch64__
#include "arm.h"
#else
#include "x86.h"
#endif
#include "exports.h"
