# Libraries that another program loads. Each is built on the public API, and lies beside libkiln.
function(kiln_plugin host)
  file(GLOB sources CONFIGURE_DEPENDS ${host}/*.cpp)
  add_library(kiln_${host} MODULE ${sources})
  target_link_libraries(kiln_${host} PRIVATE kiln_client)
  # A host may unload its plugins while our threads still exist.
  target_link_options(kiln_${host} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map -Wl,-z,nodelete)
  set_target_properties(kiln_${host} PROPERTIES INSTALL_RPATH $ORIGIN)
  kiln_unity_by_folder(kiln_${host})
  add_dependencies(kiln_plugins kiln_${host})
  install(TARGETS kiln_${host} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()

add_custom_target(kiln_plugins)

include(${PROJECT_SOURCE_DIR}/cmake/onnxruntime.cmake)
if(KILN_ONNXRUNTIME_INCLUDE)
  kiln_plugin(onnxruntime)
  target_include_directories(kiln_onnxruntime SYSTEM PRIVATE ${KILN_ONNXRUNTIME_INCLUDE})
endif()

# The op takes TensorFlow's functions from the library that its host has loaded. An empty one lends that name to the link.
kiln_plugin(tensorflow)
file(GENERATE OUTPUT empty.cpp CONTENT "")
add_library(tensorflow_framework SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(tensorflow_framework PROPERTIES SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                                                      EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(kiln_tensorflow PRIVATE -Wl,--push-state,--no-as-needed tensorflow_framework -Wl,--pop-state)
