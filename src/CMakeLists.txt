add_library(kiln SHARED)
add_library(tensorkiln::kiln ALIAS kiln)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(kiln PUBLIC cxx_std_20)
target_link_libraries(kiln PUBLIC $<BUILD_INTERFACE:kiln_dlpack> PRIVATE kiln_objects)
target_link_options(kiln PRIVATE -Wl,-Bsymbolic-functions -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# SOVERSION goes up with each release that changes the layout of a public type, or removes a function.
set_target_properties(kiln PROPERTIES SOVERSION 1 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# All of the library's code. The C++ tests link this, since the library exports only its public API.
add_library(kiln_objects INTERFACE)
target_link_libraries(kiln_objects INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
set(wrap_new -Wl,--wrap=_Znwm) # See support/memory.cpp.
target_link_options(kiln_objects INTERFACE ${wrap_new})

# What the library's parts and their tests see.
add_library(kiln_internal INTERFACE)
target_include_directories(kiln_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kiln_internal INTERFACE kiln_fmt kiln_json kiln_protozero kiln_xxhash)

# Compiles every source below `folder` into the library, as the object library kiln_<name>.
function(kiln_part name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_library(kiln_${name} OBJECT ${sources})
  target_link_libraries(kiln_${name} PRIVATE kiln_internal)
  kiln_unity_by_folder(kiln_${name})
  target_sources(kiln_objects INTERFACE $<TARGET_OBJECTS:kiln_${name}>)
endfunction()

kiln_part(support support)
target_compile_options(kiln_support PRIVATE -O2)
kiln_part(ir ir)
kiln_part(data data)
target_link_libraries(kiln_data PRIVATE ZLIB::ZLIB JPEG::JPEG PNG::PNG)
target_link_libraries(kiln_objects INTERFACE ZLIB::ZLIB JPEG::JPEG PNG::PNG)
kiln_part(readers readers)
target_link_libraries(kiln_readers PRIVATE Snappy::snappy)
target_link_libraries(kiln_objects INTERFACE Snappy::snappy)
kiln_part(passes passes)
kiln_part(precision precision)
kiln_part(export export)
kiln_part(runtime runtime)
if(KILN_NVTX_INCLUDE)
  set_source_files_properties(runtime/profiler_ranges.cpp PROPERTIES COMPILE_DEFINITIONS KILN_NVTX
                              COMPILE_OPTIONS "-idirafter;${KILN_NVTX_INCLUDE}")
endif()
kiln_part(inspection inspection)
target_compile_definitions(kiln_runtime PRIVATE KILN_VERSION="${PROJECT_VERSION}")
kiln_part(repository repository)
kiln_part(c_api c_api)
target_link_libraries(kiln_c_api PRIVATE kiln_dlpack)
add_subdirectory(backends)
if(KILN_FUZZING)
  # The fuzzers steer by coverage of what reads untrusted bytes. In the kernels it would only cost time.
  foreach(part IN ITEMS ir data readers precision runtime repository)
    target_compile_options(kiln_${part} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()

# For what is built on the public API: the library, and a private copy of the text and file helpers in support/.
add_library(kiln_client INTERFACE)
target_sources(kiln_client INTERFACE $<TARGET_OBJECTS:kiln_support>)
target_link_libraries(kiln_client INTERFACE kiln kiln_internal Threads::Threads)
target_link_options(kiln_client INTERFACE ${wrap_new})
add_subdirectory(cli)
add_subdirectory(plugins)
