find_package(GTest REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(kiln_tests ${sources})
target_include_directories(kiln_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kiln_tests PRIVATE kiln kiln_internal GTest::gtest_main)
target_compile_options(kiln_tests PRIVATE -O0)
if(KILN_SANITIZE)
  target_compile_definitions(kiln_tests PRIVATE KILN_SANITIZED)
endif()
kiln_unity_by_folder(kiln_tests)
add_test(NAME kiln_tests COMMAND kiln_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_library(clamp MODULE ${PROJECT_SOURCE_DIR}/examples/custom_op/clamp_plugin.cpp)
target_link_libraries(clamp PRIVATE kiln kiln_json)
target_compile_options(clamp PRIVATE -O0)

# The one test that ThreadSanitizer needs, so that `make test-threads` compiles no other.
add_executable(kiln_threads_test EXCLUDE_FROM_ALL reliability/threads_test.cpp harness/check.cpp harness/model.cpp)
target_include_directories(kiln_threads_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kiln_threads_test PRIVATE kiln kiln_internal GTest::gtest_main)
target_compile_options(kiln_threads_test PRIVATE -O0)
set_target_properties(kiln_threads_test PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
