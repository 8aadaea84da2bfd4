cmake_minimum_required(VERSION 3.25)
project(tensorkiln VERSION 0.1.0 LANGUAGES CXX)

option(KILN_TESTS "Build the C++ tests" OFF)
option(KILN_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(src)
if(KILN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
