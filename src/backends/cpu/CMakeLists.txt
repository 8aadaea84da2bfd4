kiln_part(cpu .)
target_compile_options(kiln_cpu PRIVATE -O2)

# Each instruction set is a translation unit of its own, so that its code is reached only through its table.
# Without contraction, a program rounds after each instruction unless a kernel asks for a fused multiply-add.
set(kernel_flags -O2 -ffp-contract=off -fno-strict-aliasing -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Keeps the order of the register tiles as written; GCC otherwise shuffles sums between registers.
  list(APPEND kernel_flags -fno-tree-ter)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
foreach(set IN ITEMS portable avx2 avx512)
  set(flags ${kernel_flags} ${${set}_flags})
  set_source_files_properties(simd/${set}.cpp simd/packed_${set}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                              COMPILE_OPTIONS "${flags}")
endforeach()
set(flags ${kernel_flags} ${avx512_flags})
set_source_files_properties(simd/tiles.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "${flags}")
