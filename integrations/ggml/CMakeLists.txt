# libkvattn-ggml.so, and kvattn-ggml, which runs a command with it. docs/llama-cpp.md is the manual.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(FATAL_ERROR "KVATTN_BUILD_GGML needs Linux.")
endif()

# Only ggml's headers are needed: from an installation, or from a checkout of llama.cpp.
find_path(ggml_headers ggml-cpu.h HINTS ${KVATTN_GGML_DIR} PATH_SUFFIXES include ggml/include
          NO_CACHE)
if(ggml_headers)
  file(STRINGS ${ggml_headers}/ggml.h custom_ops REGEX ggml_custom_4d)  # since April 2025
endif()
if(NOT custom_ops)
  kvattn_fetch(ggml SOURCE_SUBDIR none)
  set(ggml_headers ${kvattn_fetched_dir}/include)
endif()

kvattn_glob(sources *.cpp)
add_library(kvattn-ggml MODULE ${sources})
kvattn_batch(kvattn-ggml)
target_include_directories(kvattn-ggml SYSTEM PRIVATE ${ggml_headers})
target_link_libraries(kvattn-ggml PRIVATE kvattn_dispatch kvattn_warnings ${CMAKE_DL_LIBS})
# It is loaded before the program's own libraries. If it needed the system's C++ or OpenMP runtime,
# that would stand in for the newer one that a program may bring.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kvattn-ggml PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed
                    LINKER:--version-script=${exports})
set_target_properties(kvattn-ggml PROPERTIES LINK_DEPENDS ${exports}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set(library_from_launcher .)
configure_file(kvattn-ggml.in ${PROJECT_BINARY_DIR}/kvattn-ggml @ONLY)

if(KVATTN_INSTALL)
  install(TARGETS kvattn-ggml DESTINATION ${CMAKE_INSTALL_LIBDIR}/kvattn)
  file(RELATIVE_PATH library_from_launcher ${CMAKE_INSTALL_FULL_BINDIR}
       ${CMAKE_INSTALL_FULL_LIBDIR}/kvattn)
  configure_file(kvattn-ggml.in installed/kvattn-ggml @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/installed/kvattn-ggml TYPE BIN)
endif()
