file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kiln_cli ${sources})
target_link_libraries(kiln_cli PRIVATE kiln_client kiln_cli11)
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Nothing here is hot, and the flag and JSON libraries take three times as long to compile with optimisation.
target_compile_options(kiln_cli PRIVATE -O0)
set_source_files_properties(parser.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

kiln_embed_text(kiln_cli report.html report_page.inc)
