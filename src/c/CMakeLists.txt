# libkvattn, the C library: kvattn::c is shared, and kvattn::c_static static. docs/c.md is the manual.
if(TARGET kvattn_dispatch)
  set(kernels kvattn_dispatch)
else()
  set(kernels kvattn_c_kernels)
  kvattn_add_dispatch(${kernels} ISAS ${KVATTN_ISAS})
endif()

add_library(kvattn_c_objects OBJECT arguments.cpp cache.cpp library.cpp status.cpp step.cpp
            threads.cpp view.cpp)
target_link_libraries(kvattn_c_objects PRIVATE ${kernels} $<TARGET_NAME_IF_EXISTS:kvattn_warnings>)
target_compile_definitions(kvattn_c_objects PRIVATE KVATTN_VERSION="${PROJECT_VERSION}")
# Whatever flags a parent project has, errors are exceptions until they reach the interface.
target_compile_options(kvattn_c_objects PRIVATE -fexceptions -fno-lto $<$<CONFIG:Release>:-O2>
                       $<$<NOT:$<PLATFORM_ID:Darwin>>:-fno-semantic-interposition>)
set_target_properties(kvattn_c_objects PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                      UNITY_BUILD_BATCH_SIZE 0 INTERPROCEDURAL_OPTIMIZATION OFF CXX_EXTENSIONS OFF)
# Tuned for any x86, g++ clears each small struct with `rep stos`, which is slow to start.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  target_compile_options(kvattn_c_objects PRIVATE -mstringop-strategy=libcall)
endif()
set(objects $<TARGET_OBJECTS:kvattn_c_objects>)

# The functions that the header declares are all that either library exports.
set(header ${PROJECT_SOURCE_DIR}/include/kvattn/kvattn.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} text)
string(REGEX MATCHALL "\n(const )?[a-z0-9_]+\\*? kvattn_[a-z_]+\\(" names "${text}")
list(TRANSFORM names REPLACE ".* (kvattn_[a-z_]+).*" "\\1")
function(write_names file start each end)
  list(TRANSFORM names REPLACE "(.+)" "${each}\n")
  string(REPLACE "\n;" "\n" lines "${names}")
  string(REPLACE "<end>" ";" lines "${lines}")
  file(CONFIGURE OUTPUT ${file} CONTENT "${start}${lines}${end}")
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/${file} PARENT_SCOPE)
endfunction()

# What a C program must link beside the static library.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(TRANSFORM runtime REPLACE ".*/lib(.*)\\.a$" "\\1")  # as CMake names a static runtime
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(REMOVE_DUPLICATES runtime)
if(APPLE)
  set(runtime c++)  # which CMake does not learn from zig
else()
  list(APPEND runtime pthread ${CMAKE_DL_LIBS})  # some builds of libstdc++ call dladdr
endif()
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF AND stdc++ IN_LIST runtime)
  find_library(own_runtime libstdc++.a PATHS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES}
               NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
endif()

add_library(kvattn_c SHARED ${objects})
target_link_libraries(kvattn_c PRIVATE ${kernels} $<$<NOT:$<BOOL:${APPLE}>>:pthread>)
set_target_properties(kvattn_c PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 EXPORT_NAME c)
if(WIN32)
  write_names(kvattn.def "EXPORTS\n" "\\1" "")
  target_sources(kvattn_c PRIVATE ${exports})
  target_link_options(kvattn_c PRIVATE -static)  # it needs no DLL but the system's
elseif(APPLE)
  write_names(exports.txt "" "_\\1" "")
  target_link_options(kvattn_c PRIVATE LINKER:-exported_symbols_list,${exports})
else()
  write_names(exports.map "{ global:\n" "\\1<end>" "local: *; };\n")
  target_link_options(kvattn_c PRIVATE LINKER:--version-script=${exports})
  if(own_runtime)
    target_link_options(kvattn_c PRIVATE -static-libstdc++ -static-libgcc)
  endif()
endif()
set_target_properties(kvattn_c PROPERTIES LINK_DEPENDS ${exports})

if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF AND CMAKE_LINKER AND CMAKE_NM AND CMAKE_OBJCOPY)
  write_names(names.txt "" "\\1" "")
  set(sealed ${CMAKE_CURRENT_BINARY_DIR}/kvattn-$<CONFIG>.o)
  set(script ${PROJECT_SOURCE_DIR}/cmake/Seal.cmake)
  set(inputs ${objects} $<TARGET_FILE:${kernels}>)
  if(own_runtime)
    list(APPEND inputs ${own_runtime})
    list(REMOVE_ITEM runtime stdc++)
  endif()
  add_custom_command(
    OUTPUT ${sealed} DEPENDS kvattn_c_objects ${objects} ${kernels} ${exports} ${script}
    COMMAND ${CMAKE_COMMAND} -DLD=${CMAKE_LINKER} -DNM=${CMAKE_NM} -DOBJCOPY=${CMAKE_OBJCOPY}
            "-DFROM=${inputs}" -DNAMES=${exports} -DTO=${sealed} -P ${script}
    COMMENT "Sealing the static C library" VERBATIM)
  add_library(kvattn_c_static STATIC ${sealed})
  set_target_properties(kvattn_c_static PROPERTIES LINKER_LANGUAGE CXX)
else()
  get_target_property(kernel_sources ${kernels} SOURCES)
  list(FILTER kernel_sources INCLUDE REGEX TARGET_OBJECTS)
  add_library(kvattn_c_static STATIC ${objects} $<TARGET_OBJECTS:${kernels}> ${kernel_sources})
endif()
target_link_libraries(kvattn_c_static INTERFACE ${runtime})
set_target_properties(kvattn_c_static PROPERTIES EXPORT_NAME c_static)

add_library(kvattn::c ALIAS kvattn_c)
add_library(kvattn::c_static ALIAS kvattn_c_static)
foreach(target kvattn_c kvattn_c_static)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME kvattn)
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()

if(KVATTN_INSTALL AND KVATTN_BUILD_C)
  install(TARGETS kvattn_c kvattn_c_static EXPORT kvattnC
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT kvattnC NAMESPACE kvattn:: FILE kvattnCTargets.cmake
          DESTINATION ${CMAKE_INSTALL_DATADIR}/kvattn/cmake)
  file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  list(TRANSFORM runtime PREPEND -l)
  list(JOIN runtime " " runtime)
  configure_file(kvattn-c.pc.in kvattn-c.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kvattn-c.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
