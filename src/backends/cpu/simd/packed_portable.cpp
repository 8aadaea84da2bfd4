#include "backends/cpu/simd/packed_table.hpp"

constinit const kiln::cpu::PackedRoutines kiln::cpu::portable_packed_routines = kPackedRoutines;
