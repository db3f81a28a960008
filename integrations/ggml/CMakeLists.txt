# The library for llama.cpp and whisper.cpp, and on Linux kvattn-ggml, which runs a command with it.
# docs/llama-cpp.md is the manual.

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

if(WIN32)
  kvattn_glob(sources *.cpp */*.cpp EXCEPT "(_posix|/preload).cpp")
else()
  kvattn_glob(sources *.cpp */*.cpp EXCEPT _windows.cpp)
endif()
add_library(kvattn-ggml SHARED ${sources})
kvattn_batch(kvattn-ggml)
target_include_directories(kvattn-ggml SYSTEM PRIVATE ${ggml_headers})
target_link_libraries(kvattn-ggml PRIVATE kvattn_dispatch kvattn_warnings ${CMAKE_DL_LIBS})
set_target_properties(kvattn-ggml PROPERTIES CXX_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(SKBUILD)  # pip puts these two folders side by side
  set(folder ${SKBUILD_DATA_DIR}/libexec/kvattn)
  set(launcher_folder ${SKBUILD_SCRIPTS_DIR})
  set(installed_from_launcher ../libexec/kvattn)
elseif(KVATTN_INSTALL)
  set(folder ${CMAKE_INSTALL_LIBDIR}/kvattn)
  set(launcher_folder ${CMAKE_INSTALL_BINDIR})
  file(RELATIVE_PATH installed_from_launcher ${CMAKE_INSTALL_FULL_BINDIR}
       ${CMAKE_INSTALL_FULL_LIBDIR}/kvattn)
endif()
if(SKBUILD OR KVATTN_INSTALL)
  install(FILES $<TARGET_FILE:kvattn-ggml> DESTINATION ${folder})
endif()

# ggml takes a file for a build of its CPU backend by its name.
if(WIN32)
  set_target_properties(kvattn-ggml PROPERTIES PREFIX "" OUTPUT_NAME ggml-cpu-kvattn)
  set_source_files_properties(entry/loader_windows.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_options(kvattn-ggml PRIVATE -static)  # it needs no DLL but the system's
  return()
endif()
set(drop_in ${PROJECT_BINARY_DIR}/libggml-cpu-kvattn.so)
add_custom_command(TARGET kvattn-ggml POST_BUILD BYPRODUCTS ${drop_in} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:kvattn-ggml> ${drop_in})
if(SKBUILD OR KVATTN_INSTALL)
  install(FILES ${drop_in} DESTINATION ${folder})
endif()
if(APPLE)
  return()
endif()

# It is loaded before the program's own libraries. If it needed the system's C++ or OpenMP runtime,
# that would stand in for the newer one that a program may bring.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kvattn-ggml PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed
                    LINKER:--version-script=${exports})
# Without a soname, a program that links it remembers its whole path.
set_target_properties(kvattn-ggml PROPERTIES LINK_DEPENDS ${exports} NO_SONAME ON)

set(library_from_launcher .)
configure_file(kvattn-ggml.in ${PROJECT_BINARY_DIR}/kvattn-ggml @ONLY)

if(SKBUILD OR KVATTN_INSTALL)
  set(library_from_launcher ${installed_from_launcher})
  configure_file(kvattn-ggml.in installed/kvattn-ggml @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/installed/kvattn-ggml DESTINATION ${launcher_folder})
endif()
