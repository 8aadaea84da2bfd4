#include "backends/cpu/simd/table.hpp"

constinit const kiln::cpu::Routines kiln::cpu::portable_routines = routines_named("portable");
