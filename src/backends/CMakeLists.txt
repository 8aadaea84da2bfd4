file(GLOB shared_sources CONFIGURE_DEPENDS *.cpp)
target_sources(kiln PRIVATE ${shared_sources})
target_link_libraries(kiln PRIVATE kiln_internal)
set_target_properties(kiln PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(cuda)
