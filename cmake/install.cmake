# What `cmake --install` and the wheel hold. Both can be moved: every path between their parts is relative.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH library_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kiln_cli PROPERTIES INSTALL_RPATH $ORIGIN/${library_from_command})
set_target_properties(kiln PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS kiln_cli)
install(TARGETS kiln EXPORT tensorkiln LIBRARY NAMELINK_SKIP INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(SKBUILD)
  # A wheel holds no links and would store the library twice, so a linker script stands in for libkiln.so.
  file(GENERATE OUTPUT wheel/libkiln.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:kiln>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/wheel/libkiln.so TYPE LIB)
else()
  install(TARGETS kiln LIBRARY NAMELINK_ONLY)
endif()
install(DIRECTORY include/kiln TYPE INCLUDE)
if(SKBUILD OR NOT KILN_dlpack_INCLUDE)
  install(FILES ${kiln_dlpack_folder}/dlpack/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kiln/dlpack)
endif()

file(RELATIVE_PATH headers_from_library ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorkiln.pc.in tensorkiln.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorkiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorkiln)
install(EXPORT tensorkiln NAMESPACE tensorkiln:: FILE tensorkiln-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tensorkiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorkiln-config-version.cmake DESTINATION ${package_folder})

if(SKBUILD)
  # An RPATH, unlike a RUNPATH, also serves the bundled libraries, such as libpng when it looks for zlib.
  target_link_options(kiln PRIVATE -Wl,--disable-new-dtags)
  install(CODE "set(library \"$<TARGET_FILE:kiln>\")")
  install(SCRIPT cmake/bundle.cmake)
endif()
