file(GLOB shared_sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln_backends OBJECT ${shared_sources})
target_link_libraries(kiln_backends PRIVATE kiln_internal)
set_target_properties(kiln_backends PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_sources(kiln_objects INTERFACE $<TARGET_OBJECTS:kiln_backends>)

add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(cuda)
