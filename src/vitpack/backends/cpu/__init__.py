"""The C++ back end for x86-64 and 64-bit Arm."""
