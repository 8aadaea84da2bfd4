# The driver and NVRTC are opened at run time and declared in driver.hpp, so this builds without a CUDA toolkit.
kiln_part(cuda .)

if(TARGET kiln_cuda)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cuh)
  # These folders are small, so they share a translation unit.
  file(GLOB ops CONFIGURE_DEPENDS fusion/*.cpp rewrites/*.cpp ops/*.cpp ops/*/*.cpp)
  set_source_files_properties(${ops} PROPERTIES UNITY_GROUP ops)
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_kernels.inc)
  add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
    DEPENDS ${kernels} embed.cmake
    COMMENT "Embedding the CUDA kernels, which need no toolkit until an engine is built")
  target_sources(kiln_cuda PRIVATE ${embedded})
  # Kernels name each other from this folder, and the host code includes some of them.
  target_include_directories(kiln_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
endif()
