#ifdef __x86_64__
#include "backends/cpu/simd/table.hpp"

constinit const kiln::cpu::Routines kiln::cpu::avx512_routines = routines_named("avx512");
#endif
