"""The C++ back end for x86-64."""
