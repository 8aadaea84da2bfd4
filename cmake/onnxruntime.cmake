# Sets KILN_ONNXRUNTIME_INCLUDE to a folder with the headers of ONNX Runtime 1.24 or later, if they can be had: the
# system's, else conda-forge's, else those of the release. Only the headers are used.
option(KILN_FETCH_ONNXRUNTIME "Fetch ONNX Runtime's headers if they are not installed" ON)
set(release 1.24.2)
set(fetched ${PROJECT_BINARY_DIR}/_deps/onnxruntime)

function(kiln_require_recent_onnxruntime accepted folder)
  file(STRINGS ${folder}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${version}")
  if(version LESS 24)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

macro(kiln_find_onnxruntime)
  find_path(KILN_ONNXRUNTIME_INCLUDE onnxruntime_c_api.h VALIDATOR kiln_require_recent_onnxruntime
            HINTS ${fetched}/include ${fetched}/onnxruntime-linux-x64-${release}/include
            PATH_SUFFIXES onnxruntime onnxruntime/core/session)
endmacro()

kiln_find_onnxruntime()
find_program(KILN_CONDA NAMES micromamba mamba conda)
if(KILN_FETCH_ONNXRUNTIME AND KILN_CONDA AND NOT KILN_ONNXRUNTIME_INCLUDE)
  message(STATUS "Fetching ONNX Runtime's headers from conda-forge")
  execute_process(COMMAND ${KILN_CONDA} create --yes --quiet --no-deps --prefix ${fetched} --override-channels
                          --channel conda-forge "onnxruntime-cpp=${release}=*cpu" OUTPUT_QUIET ERROR_QUIET TIMEOUT 300)
  kiln_find_onnxruntime()
endif()
if(KILN_FETCH_ONNXRUNTIME AND NOT KILN_ONNXRUNTIME_INCLUDE)
  message(STATUS "Fetching ONNX Runtime's headers from its release")
  file(DOWNLOAD ${github}/microsoft/onnxruntime/releases/download/v${release}/onnxruntime-linux-x64-${release}.tgz
       ${fetched}.tgz STATUS status INACTIVITY_TIMEOUT 20 TIMEOUT 300 TLS_VERIFY ON)
  if(status MATCHES "^0;")
    file(ARCHIVE_EXTRACT INPUT ${fetched}.tgz DESTINATION ${fetched} PATTERNS */include/*)
    kiln_find_onnxruntime()
  endif()
endif()
if(NOT KILN_ONNXRUNTIME_INCLUDE)
  message(NOTICE "ONNX Runtime's headers (1.24 or later) were not found, so its execution provider is left out. "
                 "Everything else works. -DKILN_ONNXRUNTIME_INCLUDE=FOLDER names them.")
endif()
