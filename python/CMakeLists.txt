# Builds the package into <build>/python. Configured by itself, it builds only the binding, for any Python, against a
# library that is already built: cmake -S python -B build/binding -DKILN_LIBRARY=/path/to/libkiln.so
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET kiln)
  project(tensorkiln_binding LANGUAGES CXX)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
  include(../cmake/compiler.cmake)
  add_library(kiln SHARED IMPORTED)
  set_target_properties(kiln PROPERTIES IMPORTED_LOCATION ${KILN_LIBRARY}
                                        INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/../include)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/tensorkiln)
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(kiln_python NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(kiln_python PRIVATE kiln)
target_link_libraries(kiln_python PRIVATE $<TARGET_NAME_IF_EXISTS:kiln_xxhash>)
if(TARGET kiln_plugins)
  add_dependencies(kiln_python kiln_plugins)
endif()
set_target_properties(kiln_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD ON
                                             INSTALL_RPATH $ORIGIN/lib)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Links rather than copies, so that an edit needs no rebuild.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tensorkiln tensorkiln/*.py tensorkiln/*.pyi)
file(MAKE_DIRECTORY ${package})
foreach(module IN LISTS modules)
  file(RELATIVE_PATH source ${package} ${CMAKE_CURRENT_SOURCE_DIR}/tensorkiln/${module})
  file(CREATE_LINK ${source} ${package}/${module} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS kiln_python LIBRARY DESTINATION .)
endif()
