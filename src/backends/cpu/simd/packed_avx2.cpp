#ifdef __x86_64__
#include "backends/cpu/simd/packed_table.hpp"

constinit const kiln::cpu::PackedRoutines kiln::cpu::avx2_packed_routines = kPackedRoutines;
#endif
