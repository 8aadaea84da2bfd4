# Puts beside the wheel's `library` whatever it loads beyond the C and C++ runtimes, with the notices of those projects.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc..)[.]so")
foreach(path IN LISTS needed)
  get_filename_component(name ${path} NAME)
  get_filename_component(contents ${path} REALPATH)
  file(INSTALL ${contents} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
endforeach()

foreach(package IN ITEMS libcli11-dev libdlpack-dev libexif-dev libfmt-dev libjpeg-dev libminizip-dev libpng-dev
                         libprotozero-dev libsnappy-dev libutfcpp-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev)
  get_filename_component(notice /usr/share/doc/${package}/copyright REALPATH)
  if(EXISTS ${notice})
    file(INSTALL ${notice} DESTINATION ${CMAKE_INSTALL_PREFIX}/third_party RENAME ${package}.txt)
  endif()
endforeach()
